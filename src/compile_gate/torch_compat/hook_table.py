"""The table of hooks: each private or replaced part of torch that the gate uses, and the checks that depend on it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hook:
    """A group of torch's names that the gate replaces, listens to or calls for one purpose."""

    targets: tuple[str, ...]  # each is "module:attribute", and the attribute may have dots
    checks: tuple[str, ...] = ()  # these are not measured if the hook fails
    extras: tuple[str, ...] = ()  # the fields of `Measurement` that are lost too, and that no check requires


_VALUE_CHECKS = ("numerics", "gradients", "state", "randomness", "layout")
_TIMED_CHECKS = ("latency", "speedup")
_COST_BY_LINE = ("shares", "anatomy")

_COMPILE_FRAME = "torch._dynamo.convert_frame:_compile"
_COMPILE_GRAPH = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
_TRACED_STACK = "torch._guards:TracingContext.extract_stack"
_GRAPH_CREATED = "torch._inductor.output_code:CompiledFxGraph.__init__"
_GRAPH_READY = "torch._inductor.output_code:CompiledFxGraph.post_compile"
_RUN_BACKWARD = "torch.autograd:_engine_run_backward"
_APPLY_BACKWARD = "torch.autograd.function:BackwardCFunction.apply"
_PROFILER_RANGE = "torch:_C._profiler._RecordFunctionFast"
_SKIP_CODE = "torch._dynamo.eval_frame:skip_code"
_OPERATOR_TYPES = ("torch._ops:OpOverload", "torch._ops:OpOverloadPacket")
_SCHEMA = "torch:ops.aten.add.Tensor._schema"
_TREE_LEAVES = "torch.utils._pytree:tree_leaves"
_TREE_MAP_ONLY = "torch.utils._pytree:tree_map_only"
_DISPATCH_MODE = (
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:is_traceable_wrapper_subclass_type",
    "torch._ops:OpOverload",
    _SCHEMA,
)
_CUDA_GRAPH_METHODS = (
    "torch.cuda:CUDAGraph.capture_begin",
    "torch.cuda:CUDAGraph.capture_end",
    "torch.cuda:CUDAGraph.replay",
)

HOOKS = {
    # What Dynamo does.
    "graphs": Hook(
        targets=(
            _COMPILE_GRAPH,
            "torch._inductor:config.max_autotune",
            "torch._inductor:config.max_autotune_gemm",
            "torch._inductor:config.cpp_wrapper",
            *_OPERATOR_TYPES,
        ),
        checks=("variations", "fallback", "recompiles", "collectives", "kernels", "compile_cost"),
        extras=_COST_BY_LINE,
    ),
    "graph_breaks": Hook(
        targets=(
            "torch._dynamo.symbolic_convert:graph_break_log",
            "torch._dynamo.convert_frame:graph_break_log",
            "torch._guards:TracingContext.try_get",
            _TRACED_STACK,
            _COMPILE_FRAME,
        ),
        checks=("fallback", "graph_breaks"),  # Dynamo logs a backend's failure as a graph break
        extras=("anatomy",),
    ),
    "recompiles": Hook(
        targets=("torch._dynamo.guards:recompiles_verbose_log", "torch._dynamo.guards:is_recompiles_verbose_enabled"),
        checks=("recompiles",),
    ),
    "fallbacks": Hook(targets=("torch._dynamo.convert_frame:log",), checks=("fallback",)),
    "shapes": Hook(
        targets=("torch.fx.experimental.symbolic_shapes:ShapeEnv._set_replacement", _COMPILE_GRAPH, _TRACED_STACK),
        checks=("recompiles",),
    ),
    "graph_shapes": Hook(
        targets=(
            "torch.fx.experimental.symbolic_shapes:ShapeEnv.replace",
            "torch.fx.experimental.sym_node:SymNode.expr",
            "torch:Tensor._base",
            "torch._dynamo.utils:get_static_address_type",
        ),
        checks=("variations",),
    ),
    "remembered_shapes": Hook(targets=("torch._dynamo:config.automatic_dynamic_local_pgo",), checks=("recompiles",)),
    "compile_time": Hook(targets=("torch._dynamo.utils:calculate_time_spent",), checks=("compile_cost",)),
    "compile_metrics": Hook(
        targets=("torch._dynamo.utils:get_compilation_metrics", "torch._dynamo.exc:get_gbid_documentation_link"),
        extras=("anatomy",),
    ),
    # A command's process attaches its observers when it first compiles.
    "first_compile": Hook(
        targets=(_COMPILE_FRAME,),
        checks=(
            "numerics",
            "outputs",
            "fallback",
            "graph_breaks",
            "recompiles",
            "cudagraphs",
            "memory",
            "compile_cost",
        ),
    ),
    # It also lists its regions, and replays them. `fallback` reports the regions that are gone.
    "regions": Hook(
        targets=(
            "torch._dynamo.convert_frame:output_codes.seen",
            "torch._dynamo.convert_frame:input_codes.seen",
            "torch._dynamo.eval_frame:OptimizeContext",
            "torch._guards:TracingContext.try_get",
            "torch:_C._autograd._top_saved_tensors_default_hooks",
            "torch:_C._current_graph_task_id",
            "torch:_C._dynamo.eval_frame.reset_code",
            "torch:_C._functorch.get_dynamic_layer_stack_depth",
            "torch:_C._len_torch_dispatch_stack",
        ),
        checks=("fallback",),
    ),
    # Each test of a pytest run compiles afresh, and a server's compiles are told apart by when it got ready.
    "frame_compiles": Hook(
        targets=(
            "torch._dynamo.pgo:reset_code_state",
            "torch:_C._dynamo.eval_frame.reset_code",
            _COMPILE_FRAME,
        ),
        checks=("recompiles", "compile_cost"),
    ),
    # If Triton is installed, this also replaces `JITFunction._do_compile` and `Autotuner.run`.
    "kernel_compiles": Hook(
        targets=(
            "torch.utils._triton:has_triton_package",
            "torch._inductor.runtime.triton_heuristics:CachingAutotuner.autotune_to_one_config",
            "torch.cuda:CUDAGraph.capture_begin",
            _SKIP_CODE,
        ),
        checks=("recompiles",),
    ),
    # What Inductor does.
    "generated_code": Hook(targets=(_GRAPH_READY,), checks=("compile_cost",)),
    "atomic_adds": Hook(targets=(_GRAPH_READY,), checks=("variations",)),
    "cpp_kernels": Hook(
        targets=(
            "torch._inductor.codecache:PyCodeCache.load_by_key_path",
            "torch._inductor.codecache:PyCodeCache.modules",
        ),
        checks=("kernels",),
        extras=("profile", *_COST_BY_LINE),
    ),
    "kernel_sources": Hook(
        targets=("torch._inductor.ir:ExternKernel", _GRAPH_CREATED, _GRAPH_READY),
        extras=_COST_BY_LINE,
    ),
    "cudagraph_logs": Hook(
        targets=(
            "torch._inductor:config.triton.cudagraphs",
            "torch._inductor.cudagraph_utils:__name__",
            "torch._inductor.scheduler:__name__",
            "torch._inductor.utils:__name__",
            _GRAPH_CREATED,
            _GRAPH_READY,
        ),
        checks=("cudagraphs",),
    ),
    "packages": Hook(
        targets=("torch._inductor.package:load_package", "torch._inductor.package:AOTICompiledModel.__call__"),
        checks=("fallback", "kernels", "compile_cost"),
    ),
    # The compile caches. If one of the first two hooks fails, its cache is switched off and no check is lost.
    "cache_keys": Hook(
        targets=(
            "torch._inductor.codecache:FxGraphHashDetails.__init__",
            "torch._inductor.graph:make_fallback",
            "torch._inductor.lowering:lowerings",
            "torch._inductor.decomposition:decompositions",
            "torch._inductor.pattern_matcher:PatternEntry",
            "torch._inductor.pattern_matcher:PatternMatcherPass",
            "torch._inductor.codegen.common:custom_backend_passes",
            "torch._inductor.codegen.common:device_codegens",
            "torch._inductor.virtualized:threadlocal",
            "torch._inductor.config:_config",
            "torch._functorch.config:_config",
            *_OPERATOR_TYPES,
        ),
    ),
    "precompiled_frames": Hook(targets=("torch._dynamo.package:DiskDynamoCache.load",)),
    "caches_off": Hook(
        targets=(
            "torch._inductor.config:fx_graph_cache",
            "torch._inductor.config:fx_graph_remote_cache",
            "torch._functorch.config:enable_autograd_cache",
            "torch._functorch.config:enable_remote_autograd_cache",
            "torch._dynamo.config:caching_precompile",
        ),
        checks=(*_VALUE_CHECKS, "kernels", "memory", *_TIMED_CHECKS),  # the code that runs may be stale
    ),
    "cache_bypasses": Hook(
        targets=("torch._functorch._aot_autograd.autograd_cache:log", "torch._inductor.codecache:log"),
        checks=("compile_cost",),
    ),
    # The builds that values are compared with.
    "force_eager": Hook(
        targets=("torch._dynamo.decorators:_set_stance", "torch._dynamo.eval_frame:_callback_from_stance"),
        checks=(*_VALUE_CHECKS, "variations", "outputs", "flops", "speedup"),
        extras=("eager_profile",),
    ),
    "compiled_runs": Hook(
        targets=("torch._inductor.output_code:CompiledFxGraph.__call__", "torch:_C._aoti.AOTIModelPackageLoader.run"),
        checks=_VALUE_CHECKS,
    ),
    "reference": Hook(
        targets=(
            "torch._subclasses.fake_tensor:FakeTensorMode.dispatch",
            "torch._ops:HigherOrderOperator",
            "torch:ops.aten._scaled_mm.default",
            "torch.utils._pytree:tree_map",
            _TREE_MAP_ONLY,
            _TREE_LEAVES,
            *_DISPATCH_MODE,
        ),
        checks=("numerics", "gradients", "state", "randomness", "variations"),
    ),
    "aligned_random": Hook(targets=("torch._inductor:config.fallback_random",), checks=("numerics", "randomness")),
    "autocast": Hook(
        targets=("torch:autocast.__enter__",),
        checks=("numerics", "gradients", "state", "randomness", "outputs"),  # their tolerances follow the dtype
    ),
    "backward": Hook(targets=(_RUN_BACKWARD,), checks=("gradients", "outputs")),
    # The probes.
    "profiler": Hook(
        targets=("torch:_C._autograd._enable_record_function", "torch:_C._autograd.DeviceType", _PROFILER_RANGE),
        checks=("fallback", "cudagraphs", "host_syncs", "kernels", "memory"),
        extras=("profile", "eager_profile", *_COST_BY_LINE),
    ),
    "cost_by_line": Hook(
        targets=(
            "torch.nn:Module._call_impl",
            "torch:_C._autograd.DeviceType",
            _RUN_BACKWARD,
            _APPLY_BACKWARD,
            _PROFILER_RANGE,
            _SKIP_CODE,
        ),
        extras=_COST_BY_LINE,
    ),
    "flops": Hook(
        targets=(
            "torch.utils.flop_counter:flop_registry",
            "torch:ops.aten._flash_attention_forward",
            "torch:ops.aten._efficient_attention_forward",
            *_DISPATCH_MODE,
        ),
        checks=("flops",),
    ),
    "thread_profiles": Hook(targets=(_APPLY_BACKWARD, _SKIP_CODE), checks=("host_work",)),
    "cuda_graphs": Hook(
        targets=_CUDA_GRAPH_METHODS,
        checks=(*_VALUE_CHECKS, "fallback", "cudagraphs", "memory"),  # the eager build must replay no graph
    ),
    "graph_recordings": Hook(
        targets=("torch._inductor.cudagraph_trees:CUDAGraphTreeManager.record_function",), checks=("cudagraphs",)
    ),
    "peak_memory": Hook(
        targets=("torch.cuda:reset_peak_memory_stats", "torch.cuda.memory:reset_peak_memory_stats"),
        checks=("memory",),
    ),
    # Several ranks.
    "collectives": Hook(
        targets=(
            "torch:_C._dispatch_get_all_op_names",
            "torch:_C.DispatchKey.BackendSelect",
            "torch:_C._distributed_c10d._resolve_process_group",
            "torch.library:Library._destroy",
            "torch.distributed._symmetric_memory:__name__",
            _SCHEMA,
            _TREE_LEAVES,
        ),
        checks=("collectives", "memory"),
    ),
    "captured_collectives": Hook(targets=_CUDA_GRAPH_METHODS, checks=("collectives",)),
    "fsdp": Hook(
        targets=("torch.distributed.fsdp:FSDPModule._get_fsdp_state",),
        checks=(*_VALUE_CHECKS, "outputs", "memory"),
    ),
    # No verdict depends on these.
    "locating": Hook(
        targets=(
            "torch:_C._current_autograd_node",
            "torch:_C._autograd._get_sequence_nr",
            "torch:_C._set_grad_enabled",
            "torch._dynamo:lookup_backend",
            "torch:ops._c10d_functional.wait_tensor",
            "torch.fx:Interpreter.run_node",
            _COMPILE_GRAPH,
            _SKIP_CODE,
            _TREE_LEAVES,
            _TREE_MAP_ONLY,
            *_DISPATCH_MODE,
        ),
    ),
    "autotuning": Hook(
        targets=(
            "torch._inductor.runtime.triton_heuristics:CachingAutotuner.benchmark_all_configs",
            "torch._inductor.runtime.benchmarking:benchmarker.benchmark_gpu",
        ),
    ),
    "code_generation": Hook(targets=("torch._inductor.compile_fx:fx_codegen_and_compile",)),
    "cache_use": Hook(
        targets=(
            "torch._dynamo.utils:counters",
            "torch._inductor.config:fx_graph_cache",
            "torch._inductor:config.force_disable_caches",
        ),
    ),
    "compile_pool": Hook(
        targets=("torch._inductor.async_compile:shutdown_compile_workers", "torch._inductor:config.compile_threads"),
    ),
    "tensor_versions": Hook(targets=("torch.autograd.grad_mode:_unsafe_preserve_version_counter",)),
    "skip_code": Hook(targets=(_SKIP_CODE,)),
    "option_names": Hook(targets=("torch._inductor:list_options",)),
    "cpp_compiler": Hook(targets=("torch._inductor.cpp_builder:get_cpp_compiler",)),
    "compile_trace": Hook(
        targets=(
            "torch._logging._internal:LazyTraceHandler",
            "torch._logging._internal:TorchLogsFormatter",
            "torch._logging._internal:trace_log",
        ),
    ),
    "warm_up": Hook(
        targets=(
            "torch._dynamo.utils:reset_frame_count",
            "torch._dynamo.trace_rules:get_torch_obj_rule_map",
            "torch._dynamo.funcname_cache:get_funcname",
            "torch._inductor.codecache:torch_key",
            "torch._inductor.config:patch",
        ),
    ),
    "bad_fork": Hook(targets=("torch.cuda:_is_in_bad_fork",)),
    # Nothing can be built without these: no suite's case, no exported case, and no simulated ranks.
    "tensors": Hook(
        targets=(
            "torch.utils._python_dispatch:_disable_current_modes",
            "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
            "torch:_C.DisableTorchFunction",
            "torch:_C.DisableTorchFunctionSubclass",
            "torch:Tensor._version",
            "torch:Tensor._values",
            "torch._dynamo.eval_frame:OptimizedModule",
            "torch.nn:Module._compiled_call_impl",
        ),
    ),
    "export": Hook(
        targets=(
            "torch.export:ExportedProgram._check_input_constraints",
            "torch._inductor:list_mode_options",
            "torch._inductor:aoti_compile_and_package",
            "torch._inductor:aoti_load_package",
            "torch.utils._pytree:tree_flatten_with_path",
            "torch.utils._pytree:keystr",
        ),
    ),
    "earlier_compiles": Hook(targets=("torch:_TorchCompileInductorWrapper", "torch:_TorchCompileWrapper")),
    "fake_group": Hook(targets=("torch.testing._internal.distributed.fake_pg:FakeStore",)),
}
