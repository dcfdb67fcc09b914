"""The callback for transformers.Trainer. It stores each checkpoint that the Trainer writes as one of ours."""

from __future__ import annotations

import os
from typing import Any

import transformers

from tfx_k8s_trainer.worker._callbacks import saves


class Callback(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, keeper: saves.Saves) -> None:
        self._saves, self._is_our_save = keeper, False
        self.checkpoint, self.step = keeper.latest_folder()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        saves.check_group("transformers", args.world_size, "On CPUs, give TrainingArguments use_cpu=True.")
        cure = "Call trainer.train(resume_from_checkpoint=callback.checkpoint)."
        saves.check_resumed(state.global_step == self.step, self.step, cure)
        if args.save_only_model:
            raise ValueError("Training cannot resume from a checkpoint without its optimizer. Drop save_only_model.")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_wanted = state.global_step < state.max_steps and self._saves.wants_one(state.global_step)
        self._is_our_save = is_wanted and not control.should_save
        control.should_save |= is_wanted
        self._make_way(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._make_way(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saves.wait()  # a best model may be saved next

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        saves.report(logs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saves.stop_if_asked()  # save_strategy="best" has overruled our save

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        step = state.global_step
        if step < state.max_steps:  # resumed from its last step, the Trainer would take one more
            is_temporary = self._is_our_save and state.best_global_step != step
            folder = os.path.join(args.output_dir, f"checkpoint-{step}")
            self._saves.save(step, saves.Draft(folder, is_temporary, model))
        self._is_our_save = False
        self._saves.stop_if_asked()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saves.wait()

    def _make_way(self, control: Any) -> None:
        """A save may remove the one before, and so may the end of training. That one must be stored by then."""
        if control.should_save or control.should_training_stop:
            self._saves.wait()
