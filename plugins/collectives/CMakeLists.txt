find_package(MPI REQUIRED COMPONENTS C)
find_package(Threads REQUIRED)

first_party_pack(MPI::MPI_C Threads::Threads)
# The pack uses MPI's C interface only.
target_compile_definitions(tenon_collectives PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
