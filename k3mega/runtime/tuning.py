"""Triton's tuner compiles a kernel's configurations one after another. Here it compiles them on all cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def compile_configurations_together() -> None:
    import triton
    from triton.runtime.autotuner import Autotuner

    time_one = Autotuner._bench

    def _bench(self: Any, *args: Any, config: Any, **meta: Any) -> Any:
        candidates = self.prune_configs(meta)
        if config == candidates[0]:
            # One that fails here fails again when it is timed, where the tuner knows what to make of that.
            with (
                ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
                triton.AsyncCompileMode(pool, ignore_errors=True),
            ):
                for candidate in candidates:
                    self.fn.run(*args, **meta | candidate.all_kwargs() | {"warmup": True})
        return time_one(self, *args, config=config, **meta)

    Autotuner._bench = _bench
