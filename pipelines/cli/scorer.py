"""The result of `tokenmill train-scorer` as text."""

import shlex

from formats.console.terminal import sections, table
from schemas.scorer import Phrase, ScorerResult
from schemas.units import format_size, plural


def trained(result: ScorerResult) -> str:
    has_sides = result.auc is not None
    name, figure, chance = ("AUC", result.auc, 0.5) if has_sides else ("correlation", result.correlation, 0)
    overview = [
        ("file", f"{result.url}, {format_size(result.bytes)}"),
        ("examples", f"{plural(result.documents, 'document')}, {plural(result.tokens, 'token')}"),
        ("held out", f"{result.held_out:,}, with none of their near copies in training"),
        (name, f"{figure:.3f}, where length alone gives {result.length_alone:.3f} and chance {chance}"),
    ]
    if result.better_than_chance:
        overview.append(("next", f"tokenmill annotate URL --score {shlex.quote(f'quality={result.url}')}"))
    else:
        overview.append(("verdict", "no better than chance"))
    header = ("weight", *(("in good", "in bad") if has_sides else ("in high", "in low")), "text")

    def listed(phrases: list[Phrase]) -> str:
        rows = [
            (f"{each.weight:+.2f}", f"{each.in_good:.1%}", f"{each.in_bad:.1%}", repr(each.text)) for each in phrases
        ]
        return table([header, *rows], right=(0, 1, 2)) if rows else "  Nothing."

    lists = {"What raises a score": listed(result.good_ngrams), "What lowers it": listed(result.bad_ngrams)}
    return sections({"Scorer": table(overview), **lists})
