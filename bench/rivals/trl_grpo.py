"""TRL's GRPOTrainer on a single-turn workload, with the same prompts and reply length."""

import random
import tempfile
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback

from bench.measure import now
from bench.race import Phases, Run
from bench.setting import Setting
from bench.workloads import GROUP_SIZE, Workload


class _StepTimer(TrainerCallback):
    """Leaves out the trainer's own setting up."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = now() - self._started


def trl_grpo(setting: Setting, workload: Workload, weights: torch.dtype = torch.float32) -> Run:
    """In bf16, fp32 weights are cast for every token. 16-bit ones are not, but round small updates away."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    model: Any
    model, update = setting.new_model("sdpa").to(weights), setting.settings(workload).algorithm.update
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(model.config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = f"w{model.config.vocab_size - 1}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end, pad_token=end)
    prompts = {credited.row.prompt_ids for credited in workload.made_up_rows()}
    texts = [" ".join(f"w{token}" for token in prompt) for prompt in sorted(map(tuple, prompts))]

    optimiser = torch.optim.AdamW(model.parameters(), update.lr, fused=True)  # its state outlives the warm-up

    def reward(completions: list[str], **_: Any) -> list[float | None]:
        return [random.Random(text).random() for text in completions]

    def step(reply: int, groups: int) -> Phases:
        with tempfile.TemporaryDirectory() as folder:
            arguments = GRPOConfig(
                folder,
                max_steps=1,
                num_generations=GROUP_SIZE,
                per_device_train_batch_size=GROUP_SIZE,
                gradient_accumulation_steps=groups,
                max_completion_length=reply,
                generation_kwargs={"min_new_tokens": reply},
                beta=0.0,
                lr_scheduler_type="constant",
                use_cpu=not setting.on_gpu,
                bf16=setting.dtype.itemsize == 2,
                gradient_checkpointing=update.gradient_checkpointing,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            timer, data = _StepTimer(), Dataset.from_dict({"prompt": texts[:groups]})
            trainer = GRPOTrainer(
                model,
                reward,
                arguments,
                data,
                processing_class=tokenizer,
                callbacks=[timer],
                optimizers=(optimiser, None),
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
        return Phases(all=timer.seconds)

    step(2, 1)
    return lambda: step(workload.reply, workload.groups)
