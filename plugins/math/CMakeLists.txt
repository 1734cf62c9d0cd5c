first_party_pack()
# Lets the compiler turn a choice between two float results into a vector blend.
target_compile_options(tenon_math PRIVATE -fno-trapping-math)
# Complex products by their formula, without the care for infinities that would take most of an FFT's time.
target_compile_options(tenon_math PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fcx-limited-range>)
