use ggml_torch::{Kernels, Profile};

use crate::context;

fn calls(profile: &Profile, op: &str) -> usize {
    profile.ops.iter().filter(|row| row.name.starts_with(op)).map(|row| row.calls).sum()
}

#[test]
fn profiles_count_the_ops_of_their_own_span_even_when_nested() {
    for kernels in [Kernels::Auto, Kernels::Ggml] {
        let ctx = context(kernels, 2);
        let x = ctx.randn((8, 8));
        let work = || x.matmul(&x).softmax(-1).eval().unwrap();
        work();
        work();
        let (inner, outer) = ctx.profile(|| {
            work();
            let ((), inner) = ctx.profile(work);
            work();
            inner
        });
        assert_eq!([calls(&inner, "matmul"), calls(&inner, "softmax")], [1, 1]);
        assert_eq!([calls(&outer, "matmul"), calls(&outer, "softmax")], [3, 3]);
        assert!(outer.total >= outer.ops.iter().map(|op| op.time).sum());
        assert!(outer.to_string().contains("softmax [8, 8]"), "{outer}");
        assert!(ctx.profile(|| ()).1.ops.is_empty());
    }
}
