"""Decoding on OpenVINO GenAI: a script for engines.py."""

import json
import sys
import time
from pathlib import Path

import numpy as np


def main(model: str, prompts: list[list[int]], steps: int, precision: str, threads: int) -> float:
    """On its paged pipeline, which beats its stateful one even at batch 1."""
    from openvino import Tensor
    from openvino_genai import ContinuousBatchingPipeline, GenerationConfig, SchedulerConfig

    properties = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,  # it would be int8
        "INFERENCE_NUM_THREADS": threads,
    }
    scheduler = SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.cache_size = True, 1  # GB, so that it need not grow
    scheduler.max_num_batched_tokens = 2048
    pipeline = ContinuousBatchingPipeline(_export(Path(model)), scheduler, "CPU", properties)

    def seconds(rows: list[list[int]]) -> float:
        inputs = [Tensor(np.array([row], dtype=np.int64)) for row in rows]
        sampling = [
            GenerationConfig(max_new_tokens=steps, ignore_eos=True, do_sample=True, rng_seed=seed)
            for seed in range(len(rows))
        ]
        started = time.perf_counter()
        results = pipeline.generate(inputs, sampling)
        assert {len(result.m_generation_ids[0]) for result in results} == {steps}
        return time.perf_counter() - started

    seconds(prompts[:1])  # which caches the prefix
    seconds(prompts)
    return seconds(prompts)


def _export(model: Path) -> Path:
    """In fp32, which it narrows on loading. Left to itself it would quantise a large model."""
    exported = model.with_name("openvino")
    if not exported.exists():
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig

        main_export(str(model), exported, "text-generation-with-past", ov_config=OVConfig(dtype="fp32"))
    return exported


if __name__ == "__main__":
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # its users then send nothing
    print("seconds:", main(**json.load(sys.stdin)))
