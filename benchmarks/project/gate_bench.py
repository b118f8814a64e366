from work import COPIES, KINDS, build

from compile_gate import Context, Workload, case


@case(params={"copy": range(COPIES), "kind": KINDS})
def model(ctx: Context, copy: int, kind: str) -> Workload:
    fn, x = build(kind, ctx.device, ctx.compiled)
    return Workload(fn, [(x,)], self_compiled=True)
