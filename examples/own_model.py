"""Train your own small model on your own text, export it, and generate from the export. Needs Transformers.

python examples/own_model.py TEXT_FILE NEW_DIRECTORY
"""

import sys
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from perf_recipes import export, prepare, train
from perf_recipes.llama.common import llama3_8b

text, out = sys.argv[1], Path(sys.argv[2])

# A tokenizer of your own. `prepare` takes a Hugging Face id too.
learned = ByteLevelBPETokenizer()
learned.train([text], vocab_size=512, special_tokens=["<eod>"], show_progress=False)
PreTrainedTokenizerFast(tokenizer_object=learned, eos_token="<eod>").save_pretrained(out / "tokenizer")
tokens = prepare([text], out / "tokens", str(out / "tokenizer"), document="paragraph")

cfg = llama3_8b()  # an architecture, to be made small
cfg.model.update(hf_model_id=None, num_layers=2, hidden_size=128, ffn_hidden_size=384, seq_length=64)
cfg.model.update(num_attention_heads=4, num_query_groups=2, kv_channels=32)
cfg.dataset.data_path = [tokens.prefix]  # the vocabulary follows from its tokenizer
cfg.train.update(train_iters=60, global_batch_size=8, micro_batch_size=8)
cfg.optimizer.lr = 3e-3
cfg.mixed_precision = "fp32"  # which most CPUs run faster
cfg.target.mode = "pretrain"  # which evaluates and saves
cfg.logger.log_interval = 20
train(cfg, out=out / "run")

export(out / "run", out / "model")  # with the tokenizer
model, tokenizer = AutoModelForCausalLM.from_pretrained(out / "model"), AutoTokenizer.from_pretrained(out / "model")
ids = model.generate(**tokenizer("The", return_tensors="pt"), min_new_tokens=20, max_new_tokens=20)
print("Generated:", repr(tokenizer.decode(ids[0])))
