"""A tiny, randomly initialised language model whose output layer is tied to its embedding."""

import copy

import pytest
import safetensors.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tests.tensor.drift import assert_stored, assert_trains, converted, same_bits

pytestmark = pytest.mark.usefixtures("device", "constants_on_device")

TOKENS = torch.arange(256).view(16, 16)


@pytest.fixture
def model():
    sizes = {"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).bfloat16().float().eval()


def test_fine_tuning_at_a_low_rate_keeps_pace_with_fp32_where_nearest_rounding_does_not(model):
    def progress(model, after_step=lambda weight: None):
        weight, start = model.lm_head.weight, model(TOKENS, labels=TOKENS).loss.item()
        optimizer = torch.optim.AdamW([weight], lr=2e-5)
        for _ in range(30):
            optimizer.zero_grad()
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
            after_step(weight)
        return start - model(TOKENS, labels=TOKENS).loss.item()

    expected = progress(copy.deepcopy(model))
    assert progress(copy.deepcopy(model), lambda w: w.data.copy_(w.bfloat16())) < 0.6 * expected
    # Each weight moves 30 steps, give or take under 20, and the loss sums 8,192 of them.
    assert progress(converted(model)) == pytest.approx(expected, rel=0.05)
    assert_stored(model.transformer.wte.weight)


def test_save_pretrained_writes_one_16_bit_table_and_reloads_tied(model, tmp_path):
    assert_trains(converted(model).transformer.wte)
    model.save_pretrained(tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert "lm_head.weight" not in saved
    assert same_bits(saved["transformer.wte.weight"], model.lm_head.weight.stored.cpu())

    loaded = GPT2LMHeadModel.from_pretrained(tmp_path).to(TOKENS.device)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)
    assert_trains(converted(loaded).transformer.wte)


def test_generation_is_unchanged_and_resizing_the_vocabulary_keeps_the_table_converted(model):
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(TOKENS[1:3, :4], **options)
    assert torch.equal(converted(model).generate(TOKENS[1:3, :4], **options), expected)

    before = model.lm_head.weight.stored.clone()
    model.resize_token_embeddings(300, mean_resizing=False)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert same_bits(model.lm_head.weight[:256], before)
    assert_trains(model.transformer.wte)
