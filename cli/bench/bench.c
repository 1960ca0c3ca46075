/* tutti bench: decides which processes there are to be, and starts them if no launcher has. */
#include <stdlib.h>
#include <sys/param.h>

#include "bench/plot.h"
#include "bench/process.h"
#include "cli.h"
#include "launch.h"
#include "machine.h"
#include "mps.h"

static int choose_processes(int gpus)
{
    int processes = gpus > 1 ? gpus : gpus == 1 ? 8 : MAX(2, MIN(8, machine_cores()));
    while (options.collective->traits & HYPERCUBE && !powerof2(processes))
        processes--;
    return MAX(processes, options.hosts);
}

static int run_launched(void)
{
    return process_run(false);
}

/* A faulty file is refused once, before any rank starts. Takes the plan's root unless there is one, and returns its
 * ranks. */
static int check_plan(void)
{
    tutti_plan *plan = NULL;
    tutti_plan_info info = TUTTI_PLAN_INFO_INIT;
    cli_require(tutti_plan_load(options.algorithm, &plan));
    cli_require(tutti_plan_query(plan, &info));
    if (info.declined)
        cli_die(EXIT_FAILURE, "%s is declined: %s", options.algorithm, info.declined);
    if (info.collective != options.collective->kind)
        cli_die(EXIT_USAGE, "%s is a plan for %s: name that collective", options.algorithm,
                tutti_collective_name(info.collective));
    if (!options.has_root)
        options.root = info.root;
    tutti_plan_destroy(plan);
    return info.ranks;
}

int bench_main(int argc, char **argv)
{
    options_parse(argc, argv);
    if (options.plot_from) {
        plot_redraw(options.plot_from, options.plot);
        return EXIT_SUCCESS;
    }

    int plan_ranks = options.algorithm && options_names_file(options.algorithm) ? check_plan() : 0;

    int inherited = launch_inherited_size();
    if (inherited > 1 && options.processes)
        cli_die(EXIT_USAGE, "--ranks starts processes, but a launcher has started %d already: use one or the other",
                inherited);
    if (!inherited && options.has_count && !options.processes && options.hosts > 1)
        options.processes = options.hosts;
    if (options.processes <= 1 && (inherited || options.has_count))
        return process_run(inherited > 1 && !mps_in_use());

    struct gpus gpus = options.has_count && mps_in_use() ? (struct gpus){0} : machine_gpus();
    int processes = options.has_count ? options.processes : plan_ranks ? plan_ranks : choose_processes(gpus.count);
    return launch_run(&(struct launch){
        .processes = processes,
        .shared_gpus = !gpus.amd && options_share_gpus(processes, gpus.count) ? gpus.count : 0,
        .grace = 3,
        .body = run_launched,
    });
}
