"""Watches every causal language model type of the installed transformers that builds tiny, for three steps.

Each answer, found or clean, is set against the same question asked in plain PyTorch.
"""

import argparse
import contextlib
import inspect
import io
import multiprocessing
import signal
import tempfile
import warnings
from collections import Counter

import torch
import transformers
from torch.nn import functional as F
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import orchestrator
import orchestrator.workers.attach.adapter  # once, for every fork

ROWS, LENGTH, WORDS, MOST_WEIGHTS, SECONDS = 2, 14, 128, 30e6, 120
SIZES = {
    64: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size input_embedding_size "
    "word_embed_proj_dim "
    "output_embedding_size intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_inner d_ff dff "
    "n_inner moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size attention_hidden_size "
    "lru_width",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads "
    "encoder_attention_heads "
    "attention_heads num_local_experts num_experts n_routed_experts",
    16: "head_dim kv_lora_rank q_lora_rank",
    8: "rotary_dim",
    1: "n_group topk_group",
    WORDS: "vocab_size",
}


def shrink(config):
    for size, names in SIZES.items():
        for name in names.split():
            with contextlib.suppress(Exception):
                if type(getattr(config, name, None)) is int and (
                    name != "head_dim" or not hasattr(config, "kv_lora_rank")
                ):
                    setattr(config, name, size)
    if hasattr(config, "kv_lora_rank"):
        config.num_key_value_heads = config.num_attention_heads
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif name.endswith("token_id") and isinstance(value, int) and value >= WORDS:
            setattr(config, name, 0)
        elif name.endswith("layer_types") and isinstance(value, list) and value:
            setattr(config, name, [value[0], value[-1]])
    return config


def tiny(kind):
    config = shrink(AutoConfig.for_model(kind))
    config.is_decoder, config.use_cache = True, False
    with torch.device("meta"):
        if (
            sum(weight.numel() for weight in AutoModelForCausalLM.from_config(config).parameters())
            > MOST_WEIGHTS
        ):
            raise ValueError("not tiny")
    return AutoModelForCausalLM.from_config(config).float().train()


def plainly(model, batch):
    """The kinds that plain PyTorch finds, in evaluation mode."""

    def changed(places):
        ids = batch["input_ids"].clone()
        ids[:, places] = (ids[:, places] + 31) % (WORDS - 8) + 4
        return model(**batch | {"input_ids": ids}).logits

    with torch.no_grad():
        own = model.eval()(**batch, labels=batch["input_ids"])
        logits, kinds, half = own.logits, set(), LENGTH // 2
        spread = (logits - logits.mean(-1, keepdim=True)).norm(dim=-1).mean()
        moved = [(changed(slice(cut, None)) - logits)[:, :cut].norm(dim=-1).max() for cut in range(1, LENGTH)]
        scored = {
            by: F.cross_entropy(logits[:, : LENGTH - by].mT, batch["input_ids"][:, by:]) for by in (0, 1, 2)
        }
        shift = min(scored, key=lambda by: abs(scored[by] - own.loss))
        shift = shift if abs(scored[shift] - own.loss) < 1e-5 * own.loss else 1
        kinds |= {"future"} if max(moved) > 1e-4 * spread or shift == 0 else set()
        kinds |= {"objective"} if shift == 2 else set()
        if "position_ids" in batch:
            across = (changed(slice(half - 1)) - logits)[:, half:].norm(dim=-1).max()
            kinds |= {"packing"} if across > 1e-4 * spread else set()
    return kinds


def answer(kind):
    signal.alarm(SECONDS)
    torch.manual_seed(0)
    batch = {"input_ids": torch.randint(4, WORDS - 4, (ROWS, LENGTH))}
    try:
        model = tiny(kind)
        if "position_ids" in inspect.signature(model.forward).parameters:  # two documents in each row
            batch["position_ids"] = (torch.arange(LENGTH) % (LENGTH // 2)).repeat(ROWS, 1)
        expected = plainly(model, batch)
        model.train()(**batch, labels=batch["input_ids"]).loss.backward()
    except Exception:
        return None
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        with orchestrator.watch(model, out=folder):
            for _ in range(3):
                optimizer.zero_grad()
                model(**batch, labels=batch["input_ids"].clone()).loss.backward()
                optimizer.step()
        (trial,) = orchestrator.load(folder).trials
    asked = ("future", "objective", "packing", "rows", "padding")
    found = [(f.kind, f.severity, f.module, f.op, f.source) for f in trial.findings if f.kind in asked]
    skipped = [f"{c.name}: {c.reason}" for c in trial.checks if c.name in asked and c.state == "skipped"]
    return expected, found, skipped


def in_a_process(kind):
    context = multiprocessing.get_context("fork")
    reading, writing = context.Pipe(False)
    process = context.Process(target=lambda: writing.send(answer(kind)))
    process.start()
    process.join()
    return reading.recv() if reading.poll() else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    arguments, counts = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    torch.set_num_threads(1)
    tiny("llama"), orchestrator.watch, torch.optim.SGD([torch.zeros(1)])  # imported once, for every fork
    for kind in arguments.kinds:
        if (result := in_a_process(kind)) is None:
            counts["do not build tiny"] += 1
            continue
        expected, found, skipped = result
        kinds = {each[0] for each in found if each[1] == "fault" or each[0] in expected}
        outcome = "skipped" if skipped else "confirmed" if kinds == expected else "DISPUTED"
        counts.update([outcome, *(f"{each[0]} ({each[1]})" for each in found)])
        if found or outcome != "confirmed":
            print(kind, outcome, sorted(expected), *found, *skipped, flush=True)
    print(f"transformers {transformers.__version__}:", dict(counts))


if __name__ == "__main__":
    main()
