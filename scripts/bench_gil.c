/* Counts the ticks of the process's CPU clock, and those that find their thread holding the GIL. */

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

int PyGILState_Check(void);

atomic_long ticks, held;

static void count(int number) {
    ticks += 1;
    held += PyGILState_Check();
}

int install(void) {
    struct sigaction action = {.sa_handler = count, .sa_flags = SA_RESTART};
    return sigaction(SIGPROF, &action, NULL);
}
