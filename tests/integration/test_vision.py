"""Images, from a file to gradients, on tiny models of the real architectures."""

from io import BytesIO

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from PIL import Image as Pillow
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import GRPOConfig, GRPOTrainer

from grpo_lab.config.sections import Decoding, Lora
from grpo_lab.core.errors import InputError
from grpo_lab.core.images import Image
from grpo_lab.core.messages import images_of
from grpo_lab.envs.dataset.pictures import with_images
from grpo_lab.envs.registered import LoadContext
from grpo_lab.envs.registry import make_environment
from grpo_lab.evaluation.stored import read_rows, stored_evaluation
from grpo_lab.hub.export import export_run
from grpo_lab.models.adapters import save_adapter, with_new_adapter
from grpo_lab.models.loading import load_base
from grpo_lab.models.logprobs import completion_logprobs
from grpo_lab.models.sampler import sample
from grpo_lab.rollouts.model_actor import model_actor
from grpo_lab.runs.rollout_log import step_rollouts
from grpo_lab.training.memory_plan import MemoryPlan
from tests.support.tiny import DEVICE, dataset_config, task_of, tiny_config, train_here, with_random_adapter
from tests.support.tiny_vision import picture, save_vision_model, write_verl
from tests.support.trl_oracle import our_gradients, trls_gradients

pytestmark = pytest.mark.slow

LETTERS = "def letters(completions, **_): return [len(each[0]['content']) for each in completions]"


@pytest.fixture(scope="module", params=["idefics3", "qwen3_vl", "qwen2_5_vl"])
def seeing(request, tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("models") / request.param, request.param)


def asking(*images):
    return with_images([{"role": "user", "content": "Plan" + " <image> and" * len(images)}], list(images))


def stock_inputs(processor, prompt):
    text = processor.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    return processor(
        text=[text],
        images=[[each.pixels() for each in images_of(prompt)]],
        add_special_tokens=False,
        return_tensors="pt",
    )


def test_images_give_the_librarys_samples_and_each_goes_through_the_tower_once(seeing, monkeypatch):
    policy, stock = load_base(seeing, DEVICE, "fp32"), AutoModelForImageTextToText.from_pretrained(seeing)
    real, passes = policy.model.base_model.get_image_features, []
    monkeypatch.setattr(
        policy.model.base_model, "get_image_features", lambda **given: passes.append(1) or real(**given)
    )
    prompts = [asking(picture(0)), asking(picture(0)), asking(picture(1)), asking(picture(2, (40, 80)), picture(0))]
    ids = [policy.encoder.encode_prompt(prompt) for prompt in prompts]
    ours = sample(policy, ids, range(4), Decoding(12, temperature=0))
    for prompt, own, completion in zip(prompts, ids, ours, strict=True):
        inputs = stock_inputs(AutoProcessor.from_pretrained(seeing), prompt)
        assert inputs["input_ids"].shape[1] == len(own)
        assert stock.generate(**inputs, max_new_tokens=12, do_sample=False)[0, len(own) :].tolist() == completion
    same, again, other, _ = completion_logprobs(policy, ids, [[20, 30]] * 4)[0]
    assert torch.equal(same, again) and (same - other).abs().min() > 1e-3
    assert len(passes) == 3


def test_gradients_with_images_equal_stock_trls(seeing, tmp_path, store):
    (tmp_path / "own.py").write_text(LETTERS)
    settings = {"beta": 0.5, "max_grad_norm": 0.0, "max_steps": 1}
    config = dataset_config(
        seeing,
        write_verl(tmp_path / "train.parquet"),
        {f"{tmp_path / 'own.py'}:letters": 1.0},
        **{f"train__{key}": value for key, value in settings.items()},
    )
    run, policy = store.create(config), with_random_adapter(load_base(seeing, DEVICE, "fp32"))
    save_adapter(policy.model, tmp_path / "start")
    prompts, responses, act = [], [], model_actor(policy, Decoding(8))

    def recording(requests):
        prompts.extend(request.prompt for request in requests)
        responses.extend(act(requests))
        return responses

    ours = our_gradients(run, policy, recording, MemoryPlan(2, 1, False))

    class GivenOurSamples(GRPOTrainer):
        def _generate_single_turn(self, *arguments, **options):
            _, *rest = super()._generate_single_turn(*arguments, **options)  # whose number differs between releases
            return [each.completion_ids for each in responses], *rest

    rows = [
        {
            "prompt": [
                {
                    "role": "user",
                    "content": [
                        {"type": "text", "text": "Look: "},
                        {"type": "image"},
                        {"type": "text", "text": " How many?"},
                    ],
                }
            ],
            "image": images_of(prompt)[0].pixels(),
        }
        for prompt in prompts[::4]
    ]
    stock = GivenOurSamples(
        model=PeftModel.from_pretrained(
            AutoModelForImageTextToText.from_pretrained(seeing), tmp_path / "start", is_trainable=True
        ),
        processing_class=AutoProcessor.from_pretrained(seeing),
        reward_funcs=lambda **_: [len(each.reply.text) for each in responses],
        train_dataset=Dataset.from_list(rows),
        args=GRPOConfig(
            output_dir=tmp_path / "stock",
            use_cpu=DEVICE == "cpu",
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            report_to="none",
            shuffle_dataset=False,
            num_generations=4,
            per_device_train_batch_size=8,
            **settings,
        ),
    )
    expected = trls_gradients(stock)
    assert expected.norm() > 1e-3 and (ours - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("all_weights", [False, True])
def test_a_run_on_verls_parquet_from_warm_start_to_export(all_weights, seeing, tmp_path, store):
    settings = {"warm_start__steps": 2, "eval__episodes": 4, "lora__all_weights": all_weights, "train__max_steps": 2}
    run = train_here(
        store, tiny_config(seeing, env__name="fs-grpo", env__path=str(write_verl(tmp_path / "t.parquet")), **settings)
    )
    assert run.status().state == "finished", run.status()
    assert step_rollouts(run)["groups"][0]["images"][0].startswith("data:image/")
    assert len({case.images[0] for case in read_rows(run, stored_evaluation(run)).cases}) == 4

    export_run(run, tmp_path / "out", "me/mine")
    snippet = (tmp_path / "out" / "README.md").read_text().split("```python")[1].split("```")[0]
    snippet = snippet.replace("'me/mine'", repr(str(tmp_path / "out"))).replace(
        f"'{seeing.split('/')[-1]}'", repr(seeing)
    )
    exec(snippet, loaded := {})
    base, inputs = (
        AutoModelForImageTextToText.from_pretrained(seeing),
        stock_inputs(loaded["processor"], asking(picture(0))),
    )
    assert not torch.allclose(loaded["model"](**inputs).logits, base(**inputs).logits)
    tower = [
        {name.rpartition("vis")[2]: weight for name, weight in each.named_parameters() if "vis" in name}
        for each in (loaded["model"], base)
    ]
    torch.testing.assert_close(*tower, atol=0, rtol=0)


def test_a_spreadsheet_names_image_files_which_the_run_keeps_and_never_splits(model, tmp_path, store):
    (tmp_path / "pics").mkdir()
    for number in range(10):
        (tmp_path / "pics" / f"{number}.png").write_bytes(picture(number).data)
    rows = "".join(f"pics\\{number % 10}.png,Question {number // 10},1\n" for number in range(30))
    (tmp_path / "rows.csv").write_text("Image,question,answer\n" + rows)
    run = store.create(dataset_config(model, tmp_path / "rows.csv"))
    (tmp_path / "pics").rename(tmp_path / "gone")
    env = make_environment(run.config.env)
    env.load(LoadContext())
    seen = {split: {images_of(env.reset(row).observe())[0] for row in rows} for split, rows in env.splits.items()}
    assert sum(map(len, seen.values())) == len(set().union(*seen.values())) == 10 and len(env.splits["test"]) == 6
    assert "needs a model" in train_here(store, run.config).status().failure.cause
    for cell, message in (
        ("../secret.png", "data's own folder"),
        ("missing.png", "no image"),
        ("rows.csv", "cannot be read"),
    ):
        (tmp_path / "rows.csv").write_text(f"image,question,answer\n{cell},Why?,1\n")
        with pytest.raises(InputError, match=f"row 1: .*{message}"):
            store.create(dataset_config(model, tmp_path / "rows.csv"))


def test_a_column_called_image_can_be_ignored(model, tmp_path, store):
    (tmp_path / "rows.csv").write_text(
        "image,question,answer\n" + "".join(f"debian:{n},Why {n}?,1\n" for n in range(9))
    )
    with pytest.raises(InputError, match="image_column to none"):
        store.create(dataset_config(model, tmp_path / "rows.csv"))
    run = store.create(dataset_config(model, tmp_path / "rows.csv", env__image_column="none"))
    assert not images_of(task_of(run.config).env.reset(0).observe())


def test_a_photo_is_seen_upright_and_on_white():
    exif = Pillow.Exif()
    exif[0x0112] = 6
    Pillow.new("RGB", (40, 20)).save(file := BytesIO(), "JPEG", exif=exif)
    assert Image(file.getvalue()).size == Image(file.getvalue()).pixels().size == (20, 40)
    assert Image.of(Pillow.new("RGBA", (4, 4))).pixels().getpixel((0, 0)) == (255, 255, 255)


def test_chosen_targets_leave_the_tower_alone(seeing):
    policy = with_new_adapter(load_base(seeing, DEVICE, "fp32"), Lora(target_modules="q_proj, mlp.down_proj"), 0)
    adapted = [name for name, weight in policy.model.named_parameters() if weight.requires_grad]
    assert {name.split(".")[-4] for name in adapted} == {"q_proj", "down_proj"}
    assert all("text_model" in name or "language_model" in name for name in adapted)
