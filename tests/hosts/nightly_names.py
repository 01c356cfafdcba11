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

_PREFETCHING = {"max_active_stages", "unshard_lookahead", "defer_reduce_grad_wait", "max_outstanding_sends"}
_schedule = pipelining.ScheduleInterleaved1F1B.__init__
if _missing := _PREFETCHING - inspect.signature(_schedule).parameters.keys():

    def _with_default_prefetching(self, *args, **options):
        _schedule(self, *args, **{name: value for name, value in options.items() if name not in _missing})

    pipelining.ScheduleInterleaved1F1B.__init__ = _with_default_prefetching
