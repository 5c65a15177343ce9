"""The n-grams that do most to part the two sides, as text. A footer's many n-grams become one phrase."""

import numpy as np

from formats.documents import Int64
from formats.tokenizer import Tokenizer
from pipelines.curate.compiled import kernel
from pipelines.curate.scoring.linear import START, Slots, fill_slots
from pipelines.learn.scorer.examples import Examples
from pipelines.learn.scorer.fit import Fit
from schemas.scorer import Phrase

_SHOWN, _TRIED = 15, 200
_ONLY_WITHIN = 1.1  # A part of a phrase that is more common than the phrase by this factor is listed on its own.
_MOST_ADDED = 64  # Tokens on each side of an n-gram.
_LEAST_PLACES, _MOST_PLACES, _AGREEING = 5, 200, 0.9  # So many of an n-gram's places must have an added token.


def phrases_of(fit: Fit, examples: Examples, tokenizer: Tokenizer, sign: int) -> list[Phrase]:
    """List those that raise a score, or with a `sign` of -1 those that lower it."""
    tokens, first_token = examples.excerpts, 1 << examples.bits
    slots = _slots_of(tokens, examples.bits)
    gains = np.maximum(sign * fit.weights, 0) * sign * (fit.rates[:, 1] - fit.rates[:, 0])
    rates = fit.rates.sum(axis=1)
    ranked, covered = list[tuple[float, Phrase]](), set[int]()
    for feature in np.argsort(-gains, kind="stable")[:_TRIED].tolist():
        if gains[feature] <= 0 or len(ranked) == 2 * _SHOWN:
            break
        if feature in covered:
            continue
        is_pair = feature < first_token
        places = np.flatnonzero((slots == feature) & (tokens != START) if is_pair else tokens == feature - first_token)
        if not len(places):
            continue
        start, stop = _phrase_at(tokens, places[:: -(-len(places) // _MOST_PLACES)], is_pair)
        ids = tokens[start:stop][tokens[start:stop] != START]
        features = {*slots[start + 1 : stop].tolist(), *(first_token + ids.astype(np.int64)).tolist()}
        features = {each for each in features if rates[each] <= _ONLY_WITHIN * rates[feature]}
        covered |= features
        text = tokenizer.decode(ids) if tokenizer.files else " ".join(map(str, ids))
        if text := text.strip("\ufffd"):  # A token may be a part of a character.
            in_bad, in_good = fit.rates[feature].round(4).tolist()
            phrase = Phrase(text=text, weight=round(fit.weights.item(feature), 4), in_good=in_good, in_bad=in_bad)
            ranked.append((float(gains[sorted(features)].sum()), phrase))
    phrases = list[Phrase]()
    for _, phrase in sorted(ranked, key=lambda entry: -entry[0]):
        if not any(_is_part(phrase, earlier) for earlier in phrases):
            phrases.append(phrase)
    return phrases[:_SHOWN]


def _is_part(phrase: Phrase, other: Phrase) -> bool:
    """Tell whether a phrase is only ever found within another."""
    return phrase.text in other.text and phrase.in_good + phrase.in_bad <= _ONLY_WITHIN * (other.in_good + other.in_bad)


def _phrase_at(tokens: Slots, places: Int64, is_pair: bool) -> tuple[int, int]:
    """Give the range of the n-gram that ends at most of these places, and of what nearly always surrounds it."""
    for shift in (0, -1) if is_pair else ():  # Other pairs may share its slot.
        places = _commonest(tokens, places, shift)
    least, edges = max(_AGREEING * len(places), _LEAST_PLACES), []
    for step, edge in ((-1, -is_pair), (1, 0)):
        for _ in range(_MOST_ADDED):
            agreeing = _commonest(tokens, places, edge + step)
            if len(agreeing) < least or START in (tokens[places[0] + edge], tokens[agreeing[0] + edge + step]):
                break
            places, edge = agreeing, edge + step
        edges.append(edge)
    return int(places[0]) + edges[0], int(places[0]) + edges[1] + 1


def _commonest(tokens: Slots, places: Int64, shift: int) -> Int64:
    """Keep the places that have the commonest token at a distance."""
    places = places[(places + shift >= 0) & (places + shift < len(tokens))]
    found, counts = np.unique(tokens[places + shift], return_counts=True)
    return places[tokens[places + shift] == found[counts.argmax()]] if len(places) else places


@kernel
def _slots_of(tokens: Slots, bits: int) -> Slots:
    slots = np.empty(len(tokens), np.uint32)
    fill_slots(tokens, bits, slots)
    return slots
