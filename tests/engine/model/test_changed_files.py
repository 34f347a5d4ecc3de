"""What a rank has loaded is its own, whatever then happens to the files."""

import os

import pytest

from support import models
from support.models import random_ids
from support.ranks import running_group


@pytest.mark.parametrize(
    ("model_type", "changes", "attention"),
    [
        ("llama", {}, "native"),
        ("llama", {}, "sdpa"),
        ("gpt2", {}, "eager"),
        ("gpt_oss", models.FAMILIES["gpt_oss"][1], "sdpa"),
        ("olmo2", {"tie_word_embeddings": True}, "auto"),
    ],
)
def test_a_running_group_does_not_see_its_file_overwritten_in_place(tmp_path, model_type, changes, attention):
    folder, prompts = models.save(models.make_model(model_type, **changes), tmp_path), [random_ids(9, seed=1)]
    with running_group(folder, attention=attention, prefix_cache=False) as group:
        (before,) = group.generate(prompts, 6)
        with open(tmp_path / "model.safetensors", "r+b") as file:
            file.write(bytes(os.path.getsize(file.name)))
        (after,) = group.generate(prompts, 6)
    assert (after.tokens, after.logprobs) == (before.tokens, before.logprobs)
