"""Decoding on vLLM, with random weights and its own CUDA graphs: a script for engines.py."""

import json
import os
import sys
import time


def main(model: str, prompts: list[list[int]], steps: int, dtype: str) -> float:
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype=dtype,
        enable_prefix_caching=True,
        max_model_len=len(prompts[0]) + steps,
        gpu_memory_utilization=0.7,  # the benchmarks' own process holds some
    )
    sampling = SamplingParams(max_tokens=steps, ignore_eos=True, detokenize=False)

    def seconds() -> float:
        started = time.perf_counter()
        engine.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False)
        return time.perf_counter() - started

    for _ in range(2):  # the first caches the prefix, and the second has the timed one's shapes
        seconds()
    return seconds()


if __name__ == "__main__":
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    print("seconds:", main(**json.load(sys.stdin)))
