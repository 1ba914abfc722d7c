"""For each case of a JSON file: runs its trial, exports that, and runs the printed text in each stack.

The libraries are imported once, and then a process is forked for each rank.
"""

import gc
import io
import json
import multiprocessing
import os
import sys
import traceback
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from functools import wraps
from pathlib import Path

import accelerate
import lightning  # noqa: F401
import small_model
import torch
import torch.distributed as dist
import torchao_on_a_cpu
from transformers import Trainer  # noqa: F401

from orchestrator.commands import export
from orchestrator.config.specs import trial_at
from orchestrator.definitions import Sweep
from orchestrator.store import Store
from orchestrator.workers.precision.quantised.layers import quantised_in
from orchestrator.workers.runtime.ranks import Ranks
from orchestrator.workers.schema.records import Measurements, Quantised, Step
from orchestrator.workers.training import assembly


def lift_needs_for_a_gpu():
    """accelerate takes FSDP and fp16 only on accelerators. These are its own lines for them."""
    start_state, start = accelerate.state.AcceleratorState.__init__, accelerate.Accelerator.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **options):
        start_state(state, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState._shared_state["distributed_type"] = state.distributed_type
            if state._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state._mixed_precision)

    @wraps(start)
    def with_fp16(accelerator, *args, **options):
        start(accelerator, *args, **options)
        if accelerator.mixed_precision == "fp16":
            settings = accelerator.scaler_handler.to_kwargs() if accelerator.scaler_handler else {}
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", **settings)

    accelerate.state.AcceleratorState.__init__, accelerate.Accelerator.__init__ = with_fsdp, with_fp16


class Observer:
    """Notes the same facts of a model, whether a trial or exported code trains it."""

    def __init__(self, model):
        self.model, self.losses, self.seen, self.counts = model, [], {}, Counter()
        model.register_forward_hook(self.after_model, with_kwargs=True)
        model.layers[0].norm.register_forward_pre_hook(self.inside_block)

    def after_model(self, model, args, batch, output):
        self.losses.append(output["loss"].detach())
        self.seen["labels"] = str(batch["labels"].dtype)

    def inside_block(self, module, args):
        block = self.model.layers[0]
        self.counts["runs of a block"] += 1
        self.seen.update(gathered=str(block.experts.dtype), computed=str(args[0].dtype))
        if torch._C._current_autograd_node() is None and hasattr(block, "unshard"):
            self.counts["whole gradients held"] += block.experts.grad is not None
            self.counts["casts cached"] += (
                torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()
            )

    def facts(self, optimizer, ranks):
        losses = torch.stack(self.losses).view(small_model.STEPS, -1).mean(1) / ranks
        if ranks > 1:
            dist.all_reduce(losses)
        weights = self.model.named_parameters()
        return (
            self.seen
            | dict(self.counts)
            | {
                "losses": losses.tolist(),
                "weights": {name: f"{p.dtype} {getattr(p, 'placements', '')}" for name, p in weights},
                "weights with a gradient": len(optimizer.state),
                "statistics updated": int(self.model.layers[0].norm.num_batches_tracked),
                "optimizer": type(getattr(optimizer, "optimizer", optimizer)).__name__,
            }
        )


def run_trial(case, ranks, folder):
    point = {"recipe": str(Path(small_model.__file__)), "seed": 0, "device": "cpu"} | case["point"]
    trial, _ = trial_at(point, case["preset"], {}, set(), force_lr=False)
    measured = Measurements(batch_size=small_model.ROWS)
    trainer = assembly.set_up(trial.spec, assembly.load_recipe(trial.spec), ranks, measured)
    observer = Observer(trainer.model)
    for batch in small_model.batches():
        rate = trainer.lr
        measured.add(Step(trainer.step(batch), 1.0, 1.0, rate, True, 1.0))
    if layers := quantised_in(trainer.model):
        measured.quantised = Quantised(dict.fromkeys(layers.taken, 1), layers.left_out)
    trial, store = replace(trial, id="abcd0123"), Store(folder)
    store.save(trial, measured)
    store.save_sweep(Sweep("matrix", [trial], ".", twins=False))
    return trial.spec, observer.facts(trainer.optimizers[0], ranks.size) | {"updates": trainer.updates}


def printed(folder, stack):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO())) as out:
        export.run(Namespace(folder=folder, trial="abcd", to=stack))
    out.seek(0)
    return out.read()


def run_text(text, stack, spec, ranks):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    count, steps = spec.train.accumulate, []
    for batch in small_model.batches():
        parts = zip(*(value.chunk(ranks.size * count) for value in batch.values()), strict=True)
        steps.append([dict(zip(batch, part, strict=True)) for part in parts][ranks.rank * count :][:count])
    model = small_model.model_with(**spec.model)
    observer, own = Observer(model), [part for step in steps for part in step]
    names = {"model": model, "loss_of": small_model.loss, "blocks": list(model.layers), "train_dataset": own}
    exec(compile(text, stack, "exec"), names)
    if stack == "trainer":
        trainer = names["trainer"]
        assert trainer.args.per_device_train_batch_size == len(own[0]["x"])
        trainer.args.save_strategy = "no"
        trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(own, batch_size=None)
        trainer.train()
        return observer.facts(trainer.optimizer, ranks.size)
    if stack == "lightning":
        trainer = names["trainer"]
        trainer.callbacks, trainer.loggers = [], []
        trainer.fit(names["Module"](), iter(own))
        return observer.facts(trainer.optimizers[0], ranks.size)
    for step in steps:
        names["train_step"](step)
    return observer.facts(names["optimizer"], ranks.size)


def run_cases(cases, rank, size):
    ranks, found, known = Ranks(torch.device("cpu"), rank, size), {}, {}
    if size > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({key: str(value) for key, value in place.items()}, TORCHELASTIC_RUN_ID="0")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="9", GROUP_RANK="0")
        dist.init_process_group("gloo", store=dist.FileStore("ranks", size), rank=rank, world_size=size)
    for index, (name, case) in enumerate(cases.items()):
        folder = Path(f"sweep-{size}-{rank}-{index}")
        try:
            spec, facts = run_trial(case, ranks, folder)
        except Exception:
            found[name] = {"trial": {"error": traceback.format_exc()}}
            continue
        found[name] = {"trial": facts}
        for stack in case["stacks"]:
            text = printed(folder, stack)
            code = (
                text[text.index("# Define first") :],
                str(spec.model),
            )  # several set-ups share their nearest
            if code not in known:
                torchao_on_a_cpu.PRODUCTS.clear()
                try:
                    known[code] = run_text(text, stack, spec, ranks) | torchao_on_a_cpu.PRODUCTS
                except Exception:
                    known[code] = {"error": traceback.format_exc()}
            found[name][stack] = known[code] | {"text": text}
    if rank == 0:
        Path(f"found-{size}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    lift_needs_for_a_gpu()
    if "with-torchao" in sys.argv:
        torchao_on_a_cpu.install()
    gc.freeze()  # or each collection that the stacks ask for would walk all that was imported
    with ExitStack() as stack:
        processes = []
        for size, cases in json.loads(Path(sys.argv[1]).read_text()).items():
            for rank in range(int(size)):
                process = multiprocessing.get_context("fork").Process(
                    target=run_cases, args=(cases, rank, int(size))
                )
                process.start()
                stack.callback(process.kill)
                processes.append(process)
        for process in processes:
            process.join()
            assert process.exitcode == 0
