/* A native library with a function for each way to crash. */
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

int *volatile nowhere = (int *)24;
volatile int zero, length = 4096;

void write_nowhere(void) { *nowhere = 1; }
void copy_to_nowhere(void) { memcpy(nowhere, (const void *)&zero, length), zero++; }
void raise_arithmetic(void) { raise(SIGFPE), zero++; }
void raise_illegal(void) { raise(SIGILL), zero++; }
void give_up(void) { abort(); }
int overflow_stack(void) { volatile char room[512] = {1}; return (length ? overflow_stack() : 0) + room[zero]; }

/* The allocator notices, and aborts with its lock held. */
void smash_heap(void)
{
    char *volatile first = malloc(5000), *volatile second = malloc(5000);
    memset(first - 16, 0x41, 16 + length);
    free(first);
    free(second);
}

void scribble_and_crash(void *object, size_t count)
{
    memset(object, 0x41, count);
    write_nowhere();
}

static pthread_barrier_t barrier;

static void *crash_with_the_others(void *unused)
{
    pthread_barrier_wait(&barrier);
    write_nowhere();
    return unused;
}

void crash_together(void)
{
    pthread_t thread;
    pthread_barrier_init(&barrier, NULL, 8);
    for (int i = 0; i < 8; i++) {
        pthread_create(&thread, NULL, crash_with_the_others, NULL);
    }
    pthread_join(thread, NULL);
}

static void exit_with_address(int number, siginfo_t *info, void *context) { _exit((int)(size_t)info->si_addr); }

void install_own_handler(void)
{
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = exit_with_address, .sa_flags = SA_SIGINFO}, NULL);
}

/* A virtual machine's faults are on purpose: its handler mends the page, or jumps out. On any other it gives up. */
static char *volatile page;
static sigjmp_buf landing;
static volatile int jumps;

static void mend_or_give_up(int number, siginfo_t *info, void *context)
{
    if (info->si_addr != page) {
        signal(number, SIG_DFL);
    } else if (jumps) {
        siglongjmp(landing, 1);
    } else {
        mprotect(page, 1, PROT_WRITE);
    }
}

void start_machine(void)
{
    page = mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = mend_or_give_up, .sa_flags = SA_SIGINFO}, NULL);
}

void fault_on_purpose(int should_jump)
{
    jumps = should_jump;
    mprotect(page, 1, PROT_NONE);
    if (sigsetjmp(landing, 1) == 0) {
        *page = 1;
    }
}

/* A library that notes a request to shut down, and passes it on to the handler that it has found. */
static struct sigaction found;
volatile sig_atomic_t should_shut_down;

static void note_and_pass_on(int number, siginfo_t *info, void *context)
{
    should_shut_down = 1;
    if (found.sa_flags & SA_SIGINFO) {
        found.sa_sigaction(number, info, context);
    }
}

void shut_down_gracefully(void)
{
    sigaction(SIGTERM, &(struct sigaction){.sa_sigaction = note_and_pass_on, .sa_flags = SA_SIGINFO}, &found);
}
