add_library(bench_device OBJECT bench/device.c bench/gpu_hip.c $<$<BOOL:${HAVE_CUDA}>:bench/gpu_cuda.c>)
target_include_directories(bench_device PRIVATE .)
target_link_libraries(bench_device PUBLIC tutti cuda_driver hip_runtime)

add_executable(tutti_cli
    cli.c flags.c json.c launch.c machine.c main.c mps.c run.c status.c text.c
    doctor/doctor.c doctor/files.c doctor/network.c doctor/pci.c doctor/settings.c doctor/software.c doctor/transfers.c
    doctor/trials.c
    topo/json.c topo/svg.c topo/text.c topo/topo.c topo/view.c
    trace/align.c trace/calls.c trace/chrome.c trace/files.c trace/missing.c trace/spans.c trace/summary.c
    trace/trace.c trace/tracks.c
    explain.c plan.c tune.c words.c
    bench/bench.c bench/collective.c bench/library_nccl.c bench/library_tutti.c bench/measure.c
    bench/options.c bench/pattern.c bench/plot.c bench/process.c bench/report.c bench/split.c bench/team.c
    bench/watch.c bench/worker.c)
# The path that CMake would give the build ends in an empty entry, which stands for the working folder.
set_target_properties(tutti_cli PROPERTIES OUTPUT_NAME tutti INSTALL_RPATH "$ORIGIN/../lib" BUILD_WITH_INSTALL_RPATH ON)
target_include_directories(tutti_cli PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tutti_cli PRIVATE bench_device ${TUTTI_ARCHIVE_libjson-c-dev} Threads::Threads ${CMAKE_DL_LIBS} m)
