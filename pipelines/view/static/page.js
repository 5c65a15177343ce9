// Keys, copying and the threshold's slider. Every page works without them, and no text of a dataset passes through here.
"use strict";

function moveAmongItems(step) {
  const items = [...document.querySelectorAll("[data-item]")];
  const place = items.indexOf(document.activeElement);
  items[place < 0 ? 0 : Math.min(Math.max(place + step, 0), items.length - 1)]?.focus();
}

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("input:not([type=range]), select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  const target = [...document.querySelectorAll("[data-key]")].find((element) => element.dataset.key === event.key);
  if (target?.matches("input")) target.focus();
  else if (target) target.click();
  else if (event.key === "j" || event.key === "k") moveAmongItems(event.key === "j" ? 1 : -1);
  else return;
  event.preventDefault();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  getSelection().selectAllChildren(target.previousElementSibling);
  await navigator.clipboard.writeText(target.previousElementSibling.textContent);
  target.textContent = "Copied";
});

// Back may restore a form as it was left, and not as its page was asked for.
addEventListener("pageshow", () => [...document.forms].forEach((form) => form.reset()));

function setUpSlider(form, slider) {
  const stops = slider.dataset.stops.split(" ");
  const [line, going] = ["line", "going"].map((id) => document.getElementById(id));
  let shown = location.search;
  let timer, request;

  function draw() {
    const percent = (100 * slider.value) / slider.max;
    const keepsLow = form.elements.keep.value === "low";
    for (const end of ["x1", "x2"]) line.setAttribute(end, `${percent}%`);
    going.setAttribute("x", `${keepsLow ? percent : 0}%`);
    going.setAttribute("width", `${keepsLow ? 100 - percent : percent}%`);
    slider.setAttribute("aria-valuetext", form.elements.cut.value);
  }

  function placeAtTypedValue() {
    const distances = stops.map((stop) => Math.abs(stop - form.elements.cut.defaultValue));
    slider.value = distances.indexOf(Math.min(...distances));
    draw();
  }

  async function load() {
    const address = `${form.action}?${new URLSearchParams(new FormData(form))}`;
    request = new AbortController();
    const { signal } = request;
    try {
      const text = await (await fetch(address, { signal })).text();
      const outcome = new DOMParser().parseFromString(text, "text/html").getElementById("outcome");
      document.getElementById("outcome").replaceWith(document.adoptNode(outcome));
      history.pushState(null, "", address);
      shown = location.search;
    } catch {
      if (!signal.aborted) location.assign(address); // That page names the cause.
    }
  }

  slider.addEventListener("input", () => {
    form.elements.cut.value = stops[slider.value];
    draw();
    request?.abort();
    document.getElementById("outcome").setAttribute("aria-busy", "true");
    clearTimeout(timer);
    timer = setTimeout(load, 200);
  });
  addEventListener("popstate", () => location.search === shown || location.reload());
  addEventListener("pageshow", placeAtTypedValue);
  placeAtTypedValue();
}

const cutForm = document.getElementById("cut");
cutForm?.addEventListener("change", ({ target }) => {
  if (!target.matches("select")) return;
  if (target.dataset.clears) cutForm.elements[target.dataset.clears].value = "";
  sessionStorage.setItem("focus", target.name);
  cutForm.requestSubmit();
});
cutForm?.elements[sessionStorage.getItem("focus")]?.focus();
sessionStorage.removeItem("focus");
if (document.getElementById("slider")) setUpSlider(cutForm, document.getElementById("slider"));

const firstMark = document.querySelector(".passage mark");
if (firstMark && !scrollY && firstMark.getBoundingClientRect().top > innerHeight) {
  firstMark.scrollIntoView({ block: "center" });
}
