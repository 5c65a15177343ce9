"""Against `transformers`, which needs tokenizers 0.23. `make test-compat` runs these in an environment of their own."""

import json

import pytest
import torch
import transformers

from formats.tokenizer.chat import ChatTemplate
from formats.tokenizer.resolve import resolve_tokenizer
from runner.train.pretrained import open_pretrained
from tests.support.commands import losses, pack, runner
from tests.support.files import (
    CHATML_FLAGS,
    SAMPLE,
    SENTENCEPIECE,
    STORIES,
    TOKENIZER,
    documents_of,
    expected_ids,
    put,
    stories,
)
from tests.support.runs import train
from tokenmill import open_dataset

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [{"role": "user", "content": "Say: the same"}, {"role": "assistant", "content": "Say: the same"}],
    [
        {"role": "system", "content": "Be brief. {{ x }}"},
        {"role": "user", "content": " 你好 😀\n\nSay 12345"},
        {"role": "assistant", "content": "def f():\n    return 1"},
        {"role": "user", "content": "assistant"},
        {"role": "assistant", "content": "Done."},
    ],
]


def assert_same_logits(ours, theirs, length=96):
    source = open_pretrained(str(ours))
    inputs = torch.randint(source.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    reference = transformers.AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32)
    with torch.no_grad():
        found = source.model().network(inputs, torch.arange(length).expand(2, -1), None)
        torch.testing.assert_close(found, reference(inputs).logits, atol=1e-3, rtol=0)


def test_the_old_library_packs_the_same_ids_with_a_notice(tmp_path):
    results = [pack(STORIES, tmp_path / engine, "--engine", engine) for engine in ("auto", "reference")]
    assert "40 times slower" in results[1].ok.err
    assert results[0].json["id"] == results[1].json["id"]
    assert documents_of(tmp_path / "auto") == expected_ids(stories())


@pytest.mark.parametrize("tokenizer", [TOKENIZER, SENTENCEPIECE])
def test_a_trained_and_exported_model(tmp_path, tokenizer):
    data, run, exported = tmp_path / "data", tmp_path / "run", tmp_path / "exported"
    assert pack(STORIES, data, "--lowercase", "--bos", "<|im_start|>", *CHATML_FLAGS, tokenizer=tokenizer).ok
    assert train(data, run, "--steps", 30, "--objective", "span").ok
    assert runner("export", run, "--output", exported).ok
    assert_same_logits(run, exported)
    theirs = transformers.AutoTokenizer.from_pretrained(exported)
    assert [*theirs(stories(1)[0]).input_ids, theirs.eos_token_id] == open_dataset(data)[0].tolist()
    assert len(theirs) == open_pretrained(str(run)).vocab_size
    assert theirs.apply_chat_template(CHATS[0], tokenize=False).startswith("<|im_start|>user\nSay")


def test_llama_3_scaling_untied_weights_and_several_files(tmp_path):
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "rope_theta": 500.0,
    }
    sizes = {
        "hidden_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 16,
    }
    options = {"intermediate_size": 64, "vocab_size": 99, "initializer_range": 0.2, "tie_word_embeddings": False}
    config = transformers.LlamaConfig(
        rope_parameters=scaling | {"original_max_position_embeddings": 32}, **sizes, **options
    )
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path, max_shard_size="50KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_same_logits(tmp_path, tmp_path)


@pytest.mark.hub
def test_smollm2_gives_the_same_logits(hub):
    hub(SMOL, "model.safetensors")
    assert_same_logits(SMOL, SMOL)
    assert (
        "Paris"
        in runner("sample", SMOL, "--chat", "--prompt", "What is the capital of France?", "--temperature", 0).ok.out
    )


@pytest.mark.hub
def test_chats_get_the_ids_of_apply_chat_template(hub, tmp_path):
    hub(SMOL)
    assert pack(
        put(tmp_path / "a.jsonl", [{"messages": chat} for chat in CHATS]),
        tmp_path / "out",
        "--kind",
        "chat",
        tokenizer=SMOL,
    ).ok
    theirs, data = transformers.AutoTokenizer.from_pretrained(SMOL), open_dataset(tmp_path / "out")
    for number, chat in enumerate(CHATS):
        document = data.document(number)
        assert document.tokens.tolist() == theirs.apply_chat_template(chat)["input_ids"]
        answers = "".join(turn["content"] + "<|im_end|>" for turn in chat if turn["role"] == "assistant")
        assert theirs.decode(document.tokens[document.targets]) == answers


@pytest.mark.hub
def test_where_a_transformers_class_replaces_the_files_pre_tokenizer_the_file_wins(hub):
    """`GPT2Tokenizer` drops the splitting of digits that SmolLM2's tokenizer.json has, and that it was trained with."""
    chat = [{"role": "user", "content": "a\n\n12345"}, {"role": "assistant", "content": "b  6"}]
    path, ours = hub(SMOL), resolve_tokenizer(SMOL)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=path, chat_template=ours.chat_template)
    assert ChatTemplate(ours).encode(chat)[0].tolist() == theirs.apply_chat_template(chat)["input_ids"]


@pytest.mark.hub
def test_a_template_over_a_tokenizer_that_spaces_its_pieces(hub, tmp_path):
    source = "{% for m in messages %}{{ bos_token }}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}{% endfor %}"
    path = hub("FacebookAI/xlm-roberta-base")
    ours = resolve_tokenizer(path, chat_template=str(put(tmp_path / "own.jinja", source.encode())))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_file=path, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    ids, targets = ChatTemplate(ours).encode(CHATS[0])
    assert ids.tolist() == theirs.apply_chat_template(CHATS[0])["input_ids"]
    assert ours.decode(ids[targets]) == "Say: the same</s>"


@pytest.mark.hub
def test_a_few_steps_of_fine_tuning_lower_smollm2s_loss(hub, tmp_path):
    hub(SMOL, "model.safetensors")
    chats = list(map(json.loads, (SAMPLE / "chats.jsonl").read_text().splitlines()))
    sets = put(tmp_path / "a.jsonl", chats[:12]), put(tmp_path / "b.jsonl", chats[12:18])
    assert pack(sets[0], tmp_path / "data", "--val", sets[1], "--kind", "chat", tokenizer=SMOL).ok
    before = runner("eval", SMOL, tmp_path / "data", "--seq-len", 128, "--json").json["loss"]
    assert train(
        tmp_path / "data", tmp_path / "run", "--init-from", SMOL, "--seq-len", 128, "--batch-size", 2, "--steps", 3
    ).ok
    assert losses(tmp_path / "run", "val_loss")[-1] < 0.8 * before
