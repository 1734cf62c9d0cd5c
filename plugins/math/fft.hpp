// The fast Fourier transform, of any length.
#pragma once

#include <complex>
#include <cstdint>
#include <vector>

namespace tenon {

class Fft {
 public:
  using Complex = std::complex<double>;

  explicit Fft(int64_t length);

  /// The elements that run() needs at `data`.
  int64_t work_size() const { return size_; }

  /// Replaces the first `length` elements x by y[k] = the sum over n of x[n] exp(-2 pi i k n / length).
  void run(Complex* data) const;

 private:
  void run_power_of_two(Complex* data) const;

  int64_t length_;
  int64_t size_;  // a power of two
  std::vector<Complex> twiddles_;
  std::vector<Complex> chirp_;  // empty if the length is a power of two
  std::vector<Complex> filter_;
};

}  // namespace tenon
