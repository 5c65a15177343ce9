"""Continue a prompt."""

import torch
import torch.nn.functional as F

from formats.tokenizer.chat import ChatTemplate
from runner.attention import dense_mask
from runner.model import Decoder, Past
from runner.pretrained import Pretrained, with_sentinels
from schemas.errors import SettingsError


@torch.no_grad()
def sample(
    trained: Pretrained,
    prompt: str,
    chat: bool,
    most: int,
    temperature: float,
    top_k: int,
    seed: int,
    device: torch.device,
) -> str:
    """The prompt with its continuation, or for a chat the answer alone."""
    tokenizer = with_sentinels(trained.tokenizer, trained.state) if trained.state else trained.tokenizer
    info, prompt = tokenizer.info, prompt.encode(errors="surrogateescape").decode(errors="replace")
    stops = {info.eos_id}
    if chat:
        template = ChatTemplate(tokenizer)
        ids = template.prompt([{"role": "user", "content": prompt}]).tolist()
        stops.add(template.end_of_turn)
    else:
        # With no prompt and no BOS, a document starts as it did in training: after another's EOS.
        ids = [*({info.bos_id} - {None}), *tokenizer.encode(prompt).tolist()] or [*({info.eos_id} - {None})]
    if not ids:
        raise SettingsError(
            "The prompt gives no token, and the tokenizer has no BOS or EOS to start from. Give a --prompt."
        )

    model, given = trained.model().to(device), len(ids)
    both_ways = given if trained.rows.objective != "causal" else 0
    generator = torch.Generator().manual_seed(seed)
    pasts: list[Past] = [[] for _ in model.layers] if isinstance(model, Decoder) else []
    for _ in range(most):
        # The built-in model remembers what it has read. A user's reads the last row's worth again.
        start = (len(ids) - 1 if pasts[0] else 0) if pasts else max(len(ids) - trained.rows.seq_len, 0)
        inputs, places = torch.tensor([ids[start:]], device=device), torch.arange(start, len(ids), device=device)[None]
        mask = dense_mask(torch.ones_like(inputs), places < both_ways) if start < both_ways else None
        if isinstance(model, Decoder):
            logits = F.linear(model.features(inputs, places, mask, pasts)[0, -1], model.head_weight)
        else:
            logits = model(inputs, places - start, mask)[0, -1]
        scores, choices = (
            logits[: info.vocab_size].double().cpu().topk(min(top_k, info.vocab_size) if temperature else 1)
        )
        token = int(
            choices[torch.multinomial(((scores - scores[0]) / (temperature or 1)).softmax(0), 1, generator=generator)]
        )
        if token in stops:
            break
        ids.append(token)
    shown = given if chat else int(ids[0] in (info.bos_id, info.eos_id))
    return tokenizer.decode(ids[shown:])
