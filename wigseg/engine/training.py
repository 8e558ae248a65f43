"""Training with a loaded config."""

from mmengine.config import Config
from mmseg.registry import HOOKS

from wigseg.accelerate.memory import retain_freed_memory
from wigseg.engine.checkpoint_hook import SafeCheckpointHook, replace_checkpoint_hook
from wigseg.engine.config.overrides import translate_build_errors
from wigseg.engine.loaders import find_dataset_directories, find_saliency_datasets
from wigseg.engine.mixed_precision import select_optim_wrapper
from wigseg.engine.runner import SafeRunner


def run_training(config: Config, resume: bool = False, amp: bool = False) -> SafeRunner:
    config.resume = resume or config.get("resume", False)
    config.optim_wrapper["type"] = select_optim_wrapper(config.optim_wrapper.get("type", "OptimWrapper"), amp)
    with translate_build_errors(config):
        _validate_run(config)
        retain_freed_memory()
        runner = SafeRunner.from_cfg(config)
        runner.train()
    return runner


def _validate_run(config: Config) -> None:
    """Check work_dir and the datasets before anything is written or downloaded."""
    hook_config = dict(replace_checkpoint_hook(config.get("default_hooks", {}).get("checkpoint")) or {})
    hook_config.pop("priority", None)
    hook = HOOKS.build(hook_config) if "type" in hook_config else SafeCheckpointHook()
    if not config.resume and isinstance(hook, SafeCheckpointHook):
        hook.get_directory(config.work_dir).validate_unused()
    for dataset in find_saliency_datasets(config.train_dataloader):
        find_dataset_directories(dataset)
