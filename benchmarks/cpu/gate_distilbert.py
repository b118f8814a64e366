from distilbert import build

from compile_gate import Context, Workload, case


@case(devices=["cpu"])
def encoder(ctx: Context) -> Workload:
    model, tokens = build()
    return Workload(model, [(tokens,)])
