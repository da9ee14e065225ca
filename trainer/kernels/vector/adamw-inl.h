// The AdamW update. No element depends on another, nor on where its range starts.

namespace ckpt::kernels::CKPT_TARGET {

inline void adamw(const AdamWFactors& factors, float* weight, float* first_moment, float* second_moment,
                  const float* gradient, Range range) {
  for_each_vector(range, [=, f = factors](std::size_t i, auto lanes) {
    const Vec g = lanes.get(gradient + i) * broadcast(f.gradient_scale);
    const Vec m = decaying_mul_add(broadcast(f.beta1), lanes.get(first_moment + i), broadcast(f.one_minus_beta1) * g);
    const Vec v =
        decaying_mul_add(broadcast(f.beta2), lanes.get(second_moment + i), broadcast(f.one_minus_beta2) * g * g);
    const Vec direction = m / mul_add(square_root(v), broadcast(f.root_correction), broadcast(f.eps));
    const Vec w = mul_add(direction, broadcast(-f.step_size), lanes.get(weight + i) * broadcast(f.decay));
    lanes.put(m, first_moment + i);
    lanes.put(v, second_moment + i);
    lanes.put(w, weight + i);
  });
}

}  // namespace ckpt::kernels::CKPT_TARGET
