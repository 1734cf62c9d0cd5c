first_party_pack()
# Lets the compiler turn a choice between two float results into a vector blend.
target_compile_options(tenon_math PRIVATE -fno-trapping-math)
