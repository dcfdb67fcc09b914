"""Fine-tunes a public model to classify text, with transformers.Trainer. The examples have `text` and `label`."""

import tempfile
from typing import Any

import torch
import transformers

from tfx_k8s_trainer import worker

BATCH_SIZE = 16  # over all ranks
TOKENS = 64


def run_fn(fn_args: Any) -> None:
    config = {"model": "distilbert/distilbert-base-uncased", "rate": 5e-5, **(fn_args.custom_config or {})}
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(config["model"], num_labels=2)

    def encode(row: dict[str, Any]) -> dict[str, Any]:
        tokens = tokenizer(row["text"].decode(), padding="max_length", truncation=True, max_length=TOKENS)
        return {**tokens, "labels": int(row["label"])}

    arguments = transformers.TrainingArguments(
        output_dir=tempfile.mkdtemp(),
        max_steps=fn_args.train_steps,
        learning_rate=config["rate"],
        logging_steps=10,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    arguments.per_device_train_batch_size = BATCH_SIZE // arguments.world_size
    texts = worker.torch_dataset(fn_args.train_files, BATCH_SIZE, encode, rows=True, shuffle=True)
    progress = worker.transformers_callback(every="10m")
    trainer = transformers.Trainer(model, arguments, None, texts, processing_class=tokenizer, callbacks=[progress])
    trainer.train(resume_from_checkpoint=progress.checkpoint)
    trainer.save_model(fn_args.serving_model_dir)
