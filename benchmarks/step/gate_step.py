from training import COPIES, build

from compile_gate import Context, Workload, case


@case(params={"copy": range(COPIES)}, devices=["cuda"])
def train(ctx: Context, copy: int) -> Workload:
    step, x, state = build(ctx.device, ctx.compiled)
    return Workload(step, [(x,)], self_compiled=True, grad=True, state=state)
