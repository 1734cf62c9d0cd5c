#include <sndfile.h>
#include <soxr.h>

#include <cmath>
#include <mutex>
#include <numeric>

#include "frontend/tables/cells.hpp"
#include "frontend/tables/codec.hpp"
#include "frontend/tables/ragged.hpp"

namespace tenon::tables {
namespace {

constexpr Codec sndfile{"libsndfile.so.1", "libsndfile1"};
constexpr Codec soxr_library{"libsoxr.so.0", "libsoxr0"};

/// Of one channel, before and after resampling: 23 minutes at 48 kHz.
constexpr int64_t max_frames = int64_t{1} << 26;
constexpr int64_t frames_at_once = 4096;
/// Read past a cut, so that the resampler's filter sees what the whole file would give it.
constexpr double seconds_past_cut = 0.25;

class SoundFile {
 public:
  explicit SoundFile(const fs::path& file) : file_(nullptr, TENON_FROM(sndfile, sf_close)) {
    // The cause of a failure to open is kept in a global.
    static std::mutex opening;
    const std::lock_guard lock(opening);
    file_.reset(TENON_FROM(sndfile, sf_open)(file.c_str(), SFM_READ, &info_));
    if (!file_) fail("it is no WAV or FLAC file that can be read: ", TENON_FROM(sndfile, sf_strerror)(nullptr));
    require(info_.frames > 0 && info_.samplerate > 0, "it holds no sound");
    require(info_.frames <= max_frames, "it has more than the limit of ", max_frames,
            " samples, or does not say how many");
  }

  int64_t length_at(int64_t rate) const {
    const int64_t length = ceil_div(info_.frames * rate, int64_t{info_.samplerate});
    require(length <= max_frames, "at ", rate, " Hz it has more than the limit of ", max_frames, " samples");
    return length;
  }

  /// The first `length` samples at that rate.
  std::vector<float> read(int64_t rate, int64_t length) {
    if (rate == info_.samplerate) return read_mono(length);
    const double seconds = static_cast<double>(length) / static_cast<double>(rate) + seconds_past_cut;
    const std::vector<float> mono =
        read_mono(std::min<int64_t>(info_.frames, std::llround(seconds * info_.samplerate) + 1));
    std::vector<float> resampled(length);
    size_t made = 0;
    const soxr_error_t error = TENON_FROM(soxr_library, soxr_oneshot)(
        info_.samplerate, static_cast<double>(rate), 1, mono.data(), mono.size(), nullptr, resampled.data(),
        resampled.size(), &made, nullptr, nullptr, nullptr);
    if (error != nullptr) fail("it cannot be resampled: ", error);
    return resampled;
  }

 private:
  std::vector<float> read_mono(int64_t frames) {
    std::vector<float> mono;
    mono.reserve(frames);
    std::vector<float> block(frames_at_once * info_.channels);
    while (std::ssize(mono) < frames) {
      const int64_t count = std::min(frames_at_once, frames - std::ssize(mono));
      require(TENON_FROM(sndfile, sf_readf_float)(file_.get(), block.data(), count) == count,
              "it is damaged or cut short");
      for (const float* frame = block.data(); frame < block.data() + count * info_.channels; frame += info_.channels) {
        mono.push_back(std::accumulate(frame, frame + info_.channels, 0.0F) / static_cast<float>(info_.channels));
        require(std::isfinite(mono.back()), "it has a sample that is not finite");
      }
    }
    return mono;
  }

  SF_INFO info_{};
  std::unique_ptr<SNDFILE, int (*)(SNDFILE*)> file_;
};

class AudioEncoder : public RaggedEncoder<float> {
 public:
  using RaggedEncoder::RaggedEncoder;

  void see(const Row& row) override {
    lengths_.push_back(read_file(row, cells_[0], [&](const fs::path& file) { return length_of(SoundFile(file)); }));
  }

  std::optional<int64_t> length(const Table& /*table*/, int64_t sample) const override {
    return lengths_[sample + recipe.offset];
  }

 private:
  int64_t length_of(const SoundFile& sound) const {
    return std::min(sound.length_at(recipe.rate), recipe.max_length > 0 ? recipe.max_length : max_frames);
  }

  Sequence read(const Row& row) const override {
    return {read_file(row, cells_[0], [&](const fs::path& file) {
      SoundFile sound(file);
      return sound.read(recipe.rate, length_of(sound));
    })};
  }

  std::vector<int64_t> lengths_;  ///< of each row
};

}  // namespace

std::unique_ptr<Encoder> audio_encoder(const EncoderSetup& setup) { return std::make_unique<AudioEncoder>(setup); }

}  // namespace tenon::tables
