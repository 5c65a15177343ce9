"""Continue a prompt."""

import torch
from torch import Tensor

from formats.tokenizer import Tokenizer
from formats.tokenizer.chat import ChatTemplate
from runner.data.objectives import OBJECTIVES
from runner.train.pretrained import open_pretrained
from runner.train.ranks.world import local_world
from schemas.errors import SettingsError
from schemas.train import MachineConfig, SampleConfig


@torch.no_grad()
def sample(config: SampleConfig) -> str:
    """Generate the prompt's continuation and return both, or for a chat the answer alone."""
    device = local_world(MachineConfig(device=config.device)).device
    trained = open_pretrained(config.model)
    tokenizer = trained.full_tokenizer()
    info, prompt = tokenizer.info, config.prompt.encode(errors="surrogateescape").decode(errors="replace")
    stops = {info.eos_id}
    if config.chat:
        template = ChatTemplate(tokenizer)
        ids = template.prompt([{"role": "user", "content": prompt}]).tolist()
        stops.add(template.end_of_turn)
    else:
        ids = _document_start(tokenizer, prompt)
    if not ids:
        raise SettingsError(
            "The prompt gives no token, and the tokenizer has no BOS or EOS to start from. Give a --prompt."
        )

    given = len(ids)
    prefix_length = 0 if OBJECTIVES[trained.rows.objective].is_causal else given
    predict = trained.model().to(device).predictor(prefix_length, device)
    generator = torch.Generator().manual_seed(config.seed)
    for _ in range(config.max_tokens):
        token = _choose(predict(ids)[: info.vocab_size], config, generator)
        if token in stops:
            break
        ids.append(token)
    if config.chat:
        return tokenizer.decode(ids[given:])
    return tokenizer.decode(ids[1:] if ids[0] in (info.bos_id, info.eos_id) else ids)


def _document_start(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """Encode a prompt as a document's start. With no prompt and no BOS, that is as in training: after an EOS."""
    bos, eos = tokenizer.info.bos_id, tokenizer.info.eos_id
    ids: list[int] = tokenizer.encode(prompt).tolist()
    if bos is not None:
        return [bos, *ids]
    return ids if ids or eos is None else [eos]


def _choose(logits: Tensor, config: SampleConfig, generator: torch.Generator) -> int:
    if not config.temperature:
        return int(logits.argmax())
    scores, choices = logits.double().cpu().topk(min(config.top_k, len(logits)))
    chances = ((scores - scores[0]) / config.temperature).softmax(0)
    return int(choices[torch.multinomial(chances, 1, generator=generator)])
