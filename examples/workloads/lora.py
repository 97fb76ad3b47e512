"""Teaches a language model with LoRA to answer sums in words. Only the response is scored."""

import random
from collections.abc import Iterable, Iterator
from functools import cache

import peft
import torch
import transformers
from datasets import Dataset, DatasetDict
from torch.utils.data import DataLoader

BASE = "distilbert/distilgpt2"
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
OPENINGS = (
    "What is",
    "Please tell me the sum",
    "Work out",
    "I would like to know what you get from",
)


@cache
def tokenizer(base: str = BASE) -> transformers.PreTrainedTokenizerBase:
    loaded = transformers.AutoTokenizer.from_pretrained(base)
    loaded.pad_token = loaded.eos_token
    return loaded


def datasets(base: str = BASE, size: int = 480) -> DatasetDict:
    def example(index: int) -> dict[str, list[int]]:
        chance = random.Random(index)
        first, second = chance.randrange(60), chance.randrange(9)
        prompt = tokenizer(base)(f"{chance.choice(OPENINGS)} {first} + {second} ?")["input_ids"]
        response = tokenizer(base)(
            "".join(f" {WORDS[int(digit)]}" for digit in str(first + second))
        )["input_ids"]
        return {"input_ids": prompt + response, "labels": [-100] * len(prompt) + response}

    return Dataset.from_list([example(index) for index in range(size)]).train_test_split(
        0.2, seed=0
    )


def collate(examples: list[dict]) -> transformers.BatchEncoding:
    return transformers.DataCollatorForSeq2Seq(tokenizer())(examples)


def build_model(base: str = BASE) -> torch.nn.Module:
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
    return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), settings)


def build_scheduler(
    optimizer: torch.optim.Optimizer, steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    return transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)


def train(model: torch.nn.Module, batches: Iterable, steps: int) -> Iterator[torch.Tensor]:
    """Yield each step's loss."""
    optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], 0.002)
    scheduler = build_scheduler(optimizer, steps)
    for batch in batches:
        loss = model(**batch).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        yield loss.detach()


if __name__ == "__main__":
    loader = DataLoader(datasets()["train"], 8, shuffle=True, drop_last=True, collate_fn=collate)
    *_, last = train(build_model(), (batch for _ in range(2) for batch in loader), 2 * len(loader))
    print(f"The last loss is {last:.3f}.")
