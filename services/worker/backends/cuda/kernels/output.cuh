// How a product's float32 sums become its outputs, whether linear.cu or cuBLAS made them.
#pragma once

#include "common.cuh"

namespace tokenyard {

// What multiplies each of a matrix's sums: a float every `stride` words, or null for none.
struct Factors {
  const int* words;
  int stride;

  DEVICE float of(int output) const { return words ? __uint_as_float(words[Index(output) * stride]) : 1.f; }
};

// Four neighbouring outputs of any row. They go `column` columns into a row of `stride`.
class Output {
 public:
  // One of `elements` and `floats` is null. A gated product has `outputs` gates, and then as many sums that they gate.
  DEVICE Output(Element* elements, float* floats, const float* bias, const Factors& factors, int outputs, int first,
                bool gated, int stride, int column)
      : elements_(elements),
        floats_(floats),
        stride_(stride),
        column_(column + first),
        count_(min(4, outputs - first)) {
    UNROLL for (int i = 0; i < 4; i++) {
      bias_.at[i] = bias && i < count_ ? bias[first + i] : 0.f;
      up_bias_.at[i] = bias && i < count_ && gated ? bias[outputs + first + i] : 0.f;
      factors_.at[i] = i < count_ ? factors.of(first + i) : 1.f;
      up_factors_.at[i] = i < count_ && gated ? factors.of(outputs + first + i) : 1.f;
    }
  }

  DEVICE void write(int row, Floats4 y) const {
    UNROLL for (int i = 0; i < 4; i++) y.at[i] = fmaf(y.at[i], factors_.at[i], bias_.at[i]);
    store(row, y);
  }

  // Both halves are rounded first, so that a library may hand them over as elements.
  DEVICE void write_gated(int row, Floats4 y, const Floats4& up, const Gating& gating) const {
    UNROLL for (int i = 0; i < 4; i++) {
      y.at[i] = gating(widen(narrow(fmaf(y.at[i], factors_.at[i], bias_.at[i]))),
                       widen(narrow(fmaf(up.at[i], up_factors_.at[i], up_bias_.at[i]))));
    }
    store(row, y);
  }

 private:
  DEVICE void store(int row, const Floats4& y) const {
    const Index at = Index(row) * stride_ + column_;
    if (count_ == 4 && (stride_ | column_) % 4 == 0)
      return floats_ ? store4(floats_ + at, y) : store4(elements_ + at, y);
    UNROLL for (int i = 0; i < 4; i++) {
      if (i < count_ && floats_) floats_[at + i] = y.at[i];
      if (i < count_ && elements_) elements_[at + i] = narrow(y.at[i]);
    }
  }

  Element* elements_;
  float* floats_;
  int stride_, column_, count_;
  Floats4 bias_, up_bias_, factors_, up_factors_;
};

}  // namespace tokenyard
