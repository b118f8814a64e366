"""An ordinary Hugging Face Trainer script with LoRA, which knows nothing of the gate."""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--model", help="the name of a pretrained model; without one, a tiny Llama is made")
arguments = parser.parse_args()

set_seed(0)
tiny = LlamaConfig(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2, vocab_size=512)
model = AutoModelForCausalLM.from_pretrained(arguments.model) if arguments.model else LlamaForCausalLM(tiny)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=4))
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(512, (64, 32))]

with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        torch_compile=True,
        max_steps=arguments.steps,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, settings, train_dataset=data).train()
