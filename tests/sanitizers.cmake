# The toolchain of the `sanitize` preset: Clang with AddressSanitizer and UndefinedBehaviorSanitizer.
set(CMAKE_C_COMPILER clang)
set(CMAKE_CXX_COMPILER clang++)

# The runtime is a shared library, which Python can preload and packs can link to.
execute_process(COMMAND clang -print-runtime-dir OUTPUT_VARIABLE runtime_folder OUTPUT_STRIP_TRAILING_WHITESPACE)
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-shared-libasan -Wl,-rpath,${runtime_folder}")
endforeach()

# The tests' inputs are small, so optimizing would take longer than it saves; except in vector kernels and
# the core.
string(JOIN " " CMAKE_CXX_FLAGS_INIT
  -O0 -gline-tables-only -fno-omit-frame-pointer -DNDEBUG
  -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
  # With these, vectors stay out of registers, and the kernels take five times as long to compile. AddressSanitizer
  # reports the accesses to which such faults lead.
  -fno-sanitize=pointer-overflow,object-size,null,vptr,function -DHWY_IS_DEBUG_BUILD=0
  # Unoptimized, every call of a method would check this. The optimized parts do check it.
  -fno-sanitize=alignment
  # The AVX-512 kernels have the same source as the others, and would lengthen the build by a third.
  -DHWY_BROKEN_TARGETS=HWY_AVX3)
set(CMAKE_C_FLAGS_INIT ${CMAKE_CXX_FLAGS_INIT})
# In their unrolled loops, a call for each access compiles in half the time that a check in line takes.
set(TENON_VECTOR_OPTIONS -O1 -fsanitize=alignment -fsanitize-address-outline-instrumentation)
