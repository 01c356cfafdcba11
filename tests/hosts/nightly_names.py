"""torchtitan uses a few names that only a nightly torch has. Nothing in these tests depends on them."""

import inspect

from torch.distributed import fsdp, pipelining

for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    vars(pipelining).setdefault(name, type(name, (), {}))

if "param_dtype_override_fn" not in inspect.signature(fsdp.MixedPrecisionPolicy).parameters:
    _initialize = fsdp.MixedPrecisionPolicy.__init__

    def _with_one_dtype(self, *args, param_dtype_override_fn=None, **options):
        _initialize(self, *args, **options)

    fsdp.MixedPrecisionPolicy.__init__ = _with_one_dtype
