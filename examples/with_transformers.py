"""SWAG on LoRA adapters, with the Trainer of transformers. It needs the extras `transformers` and `text`.

    python examples/with_transformers.py

The reviews are made up, so that it needs no data set.
"""

import itertools
import random

import peft
import transformers
from torch.utils.data import DataLoader

from swag_dist import Predictor
from swag_dist.integrations.transformers import SWAGCallback

name = "sentence-transformers/all-MiniLM-L6-v2"
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
adapters = peft.LoraConfig(
    task_type="SEQ_CLS", target_modules=["query", "value"], layers_to_transform=[4, 5]
)
model = peft.get_peft_model(model, adapters)

words = ["awful boring terrible dreadful poor dull", "great lovely superb excellent good fine"]
things = ["film", "meal", "trip", "book", "play", "room"]
rows = [
    tokenizer(f"The {thing} was {adverb}{word}") | {"labels": label}
    for label, listed in enumerate(words)
    for thing, adverb, word in itertools.product(things, ["", "really "], listed.split())
]
random.shuffle(rows)
pad = transformers.DataCollatorWithPadding(tokenizer)
validation, test = (DataLoader(split, 16, collate_fn=pad) for split in (rows[:36], rows[36:72]))

swag = SWAGCallback(
    "lora-swag", validation=validation, test=test, classes=["bad", "good"], num_samples=5
)
arguments = transformers.TrainingArguments(
    "lora", num_train_epochs=8, learning_rate=1e-2, report_to=[]
)
transformers.Trainer(model, arguments, pad, train_dataset=rows[72:], callbacks=[swag]).train()

inputs = tokenizer(
    ["What a superb evening", "The soup was warm"], padding=True, return_tensors="pt"
)
print(
    Predictor("lora-swag", model=model).predict(inputs)[
        ["label", "confidence", "model_uncertainty"]
    ]
)
