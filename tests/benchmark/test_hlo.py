from mjx_catpol.benchmark.hlo import count_launches

MODULE = """HloModule example

%fused (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %inner = f32[] copy(%p)
}

%condition (p: f32[]) -> pred[] {
  %p = f32[] parameter(0)
  ROOT %test = pred[] fusion(%p), kind=kLoop, calls=%fused
}

%body (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %pair = (f32[], s8[4]{0}) custom-call(%p), custom_call_target="gemm"
  %first = f32[] get-tuple-element(%pair), index=0
  ROOT %next = f32[] fusion(%first), kind=kLoop, calls=%fused, metadata={op_name="a while(b)"}
}

%outer (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  ROOT %dynamic = f32[] while(%p), condition=%condition, body=%body
}

ENTRY %main (p: f32[]) -> f32[] {
  %p = f32[] parameter(0)
  %a = f32[] while(%p), condition=%condition, body=%outer, config={"known_trip_count":{"n":"10"}}
  %b = f32[] conditional(%p, %a, %a), branch_computations={%body, %condition}
  ROOT %c = f32[] bitcast(%b)
}
"""


def test_count_launches_multiplies_static_loops_and_counts_dynamic_ones_once():
    assert count_launches(MODULE) == (10 * (1 + 1 + 2) + 2 + 1, 10)
