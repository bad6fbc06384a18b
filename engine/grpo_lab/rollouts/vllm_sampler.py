"""vLLM as the sampler of GRPO, through TRL: a server, or an engine in the run's own processes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from accelerate import Accelerator
from peft.tuners.lora import LoraLayer

from grpo_lab.config.run_config import RunConfig
from grpo_lab.config.sections import Decoding
from grpo_lab.core.errors import InputError
from grpo_lab.models.adapters import ADAPTER, is_same_model
from grpo_lab.models.download import local_folder
from grpo_lab.models.policy import Policy
from grpo_lab.models.sampler import ends_at_stop_string
from grpo_lab.rollouts.model_actor import Actors, Completion

SERVER_WAIT_SECONDS = 120.0
CONCURRENT_REQUESTS = 64  # TRL's client keeps this many connections
MAX_SEQUENCES = 256  # that an engine decodes at once. TRL 1.21 fails without a number.
Prompts = Sequence[Sequence[int]]


def attach_vllm(actors: Actors, config: RunConfig, accelerator: Accelerator, step: Callable[[], int]) -> None:
    """Every rank calls it. `step` counts updates, after each of which vLLM needs the weights again."""
    from trl.generation.vllm_generation import VLLMGeneration  # takes seconds, which other runs are spared

    backend, width = config.backend, config.backend.tensor_parallel
    try:
        generation = VLLMGeneration(
            MergedView(actors.policy.transformer, local_folder(config.model, config.model_revision)),
            accelerator,
            actors.policy.encoder.tokenizer,
            mode="server" if backend.vllm_url else "colocate",
            server_base_url=backend.vllm_url and backend.vllm_url.rstrip("/"),
            server_timeout=SERVER_WAIT_SECONDS,
            tensor_parallel_size=width,
            gpu_memory_utilization=backend.vllm_memory,
            max_num_seqs=MAX_SEQUENCES,
            max_model_length=context_length(config, actors.policy),
        )
    except OSError as error:  # which requests' errors are
        if not backend.vllm_url:
            raise
        raise InputError(f"backend.vllm_url: no vLLM server answers at {backend.vllm_url}. Start it.") from error
    if backend.vllm_url:
        if actors.process_group.leads and not is_same_model(served := generation.vllm_client.model, config.model):
            raise InputError(f"backend.vllm_url: that server has {served}, and the run trains {config.model}.")
        actors.sampler, actors.replicas = _ServerSampler(config, actors.policy, step, generation), [[0]]
    else:
        actors.sampler = _ColocatedSampler(config, actors.policy, step, generation)
        actors.replicas = [list(range(first, first + width)) for first in range(0, actors.process_group.size, width)]


def context_length(config: RunConfig, policy: Policy) -> int:
    return min(config.backend.vllm_context, policy.encoder.context_length or config.backend.vllm_context)


class MergedView(torch.nn.Module):
    """What TRL sends to vLLM: the weights by their names in the base model, with the adapter added to copies.

    Given the PEFT model, TRL 1.14 would merge the adapter and take it out again, which in 16 bits changes the base.
    """

    def __init__(self, model: Any, name_or_path: str) -> None:
        """vLLM reads the model's config from `name_or_path`."""
        super().__init__()
        self.name_or_path = name_or_path
        self.model = model

    def __getattr__(self, name: str) -> Any:
        """TRL 1.21 renames weights as their checkpoint has them, by the model's config and record of its loading."""
        model = super().__getattr__("model")
        return model if name == "model" else getattr(model, name)

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        """TRL 1.21 sends their buffers too, under these names."""
        return self.model.named_modules(*arguments, **options)

    def named_parameters(self, *_: Any, **__: Any) -> Iterator[tuple[str, Any]]:
        layers = {name: module for name, module in self.model.named_modules() if isinstance(module, LoraLayer)}
        for name, weight in self.model.named_parameters():
            layer, is_adapted, kind = name.partition(".base_layer.")
            if is_adapted and kind == "weight":
                with torch.no_grad():
                    merged = (weight.float() + layers[layer].get_delta_weight(ADAPTER)).to(weight.dtype)
                yield f"{layer}.weight", merged
            elif ".lora_" not in name:
                yield name.replace(".base_layer", ""), weight.data


class VllmSampler:
    """Each row is a request with its own seed. TRL's `generate` has no seeds, and takes a group's rows for equal."""

    def __init__(self, config: RunConfig, policy: Policy, step: Callable[[], int]) -> None:
        self.policy, self.step, self.context = policy, step, context_length(config, policy)
        self._synced_at: int | None = None

    def __call__(self, prompts: Prompts, seeds: Sequence[int], decoding: Decoding, cache: Any) -> list[Completion]:
        needed = max(map(len, prompts)) + decoding.max_new_tokens
        if needed > self.context:
            raise InputError(f"backend.vllm_context: is {self.context}, and a prompt with its reply may take {needed}.")
        if self._synced_at != self.step():
            self.sync()
            self._synced_at = self.step()
        shared = {
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
            "top_k": decoding.top_k,
            "min_p": decoding.min_p,
            "repetition_penalty": decoding.repetition_penalty,
            "logprobs": 0,  # of the sampled token alone
            "stop_token_ids": sorted(self.policy.encoder.stop_ids),
            "ignore_eos": True,  # the run's end tokens govern, and not the checkpoint's
        }
        if decoding.stop_strings:  # which may be special tokens
            shared |= {"stop": list(decoding.stop_strings), "skip_special_tokens": False}
        completions, logprobs = self.generate(prompts, [shared | {"seed": seed % 2**63} for seed in seeds])
        drawn = []
        for ids, row in zip(completions, logprobs, strict=True):
            length = self._length_to_stop_string(ids, decoding)
            drawn.append(
                Completion(list(ids[:length]), [torch.nan if own is None else own for own, *_ in row[:length]])
            )
        return drawn

    def _length_to_stop_string(self, ids: Sequence[int], decoding: Decoding) -> int:
        """vLLM looks for them apart from its engine, which may be some tokens further on by then."""
        for length in range(1, len(ids) if decoding.stop_strings else 0):
            if ends_at_stop_string(self.policy, ids[:length], decoding):
                return length
        return len(ids)

    def sync(self) -> None:
        raise NotImplementedError

    def generate(self, prompts: Prompts, settings: list[dict[str, Any]]) -> tuple[Prompts, Any]:
        """Completions, and log-probs as TRL lays them out: [rows, tokens, ranks]."""
        raise NotImplementedError


def generate_here(
    generate: Any, prompts: Prompts, settings: list[dict[str, Any]], **options: Any
) -> tuple[Prompts, Any]:
    """With the `generate` of a vLLM engine in this process."""
    from trl.generation.vllm_generation import extract_logprobs
    from vllm import SamplingParams

    outputs = generate(
        [{"prompt_token_ids": list(ids)} for ids in prompts],
        sampling_params=[SamplingParams(**each, detokenize="stop" in each) for each in settings],
        use_tqdm=False,
        **options,
    )
    return [each.outputs[0].token_ids for each in outputs], extract_logprobs(outputs)[0]


class _ColocatedSampler(VllmSampler):
    def __init__(self, config: RunConfig, policy: Policy, step: Callable[[], int], generation: Any) -> None:
        super().__init__(config, policy, step)
        self.generation = generation

    def sync(self) -> None:
        self.generation.sync_weights()

    def generate(self, prompts: Prompts, settings: list[dict[str, Any]]) -> tuple[Prompts, Any]:
        return generate_here(self.generation.llm.generate, prompts, settings)


class _ServerSampler(_ColocatedSampler):
    def generate(self, prompts: Prompts, settings: list[dict[str, Any]]) -> tuple[Prompts, Any]:
        def ask(ids: Sequence[int], own: dict[str, Any]) -> dict[str, Any]:
            return self.generation.vllm_client.generate([list(ids)], generation_kwargs=own)

        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            answers = list(pool.map(ask, prompts, settings))
        return [each["completion_ids"][0] for each in answers], [each["logprobs"][0] for each in answers]
