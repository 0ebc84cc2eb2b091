/* The native side of a crash, from Linux's list of mappings: which library faulted, and why a page was not there. */
#include "crash.h"

#if defined(__linux__) && defined(__GLIBC__)

#include <execinfo.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <ucontext.h>

enum { MOST_FRAMES = 64, LINE_ROOM = 4096 + 256, FEW_BLOCKS = 16 };

typedef struct {
    uintptr_t start, end, offset;
    const char *permissions; /* as in "r-xp" */
    char *path;
} Mapping;

static uintptr_t read_hexadecimal(char **text)
{
    uintptr_t number = 0;
    for (; **text != ' ' && **text != '-'; ++*text) {
        number = number * 16 + (uintptr_t)(**text <= '9' ? **text - '0' : **text - 'a' + 10);
    }
    ++*text;
    return number;
}

/* `visit` gets each mapping of a file, until it returns true. */
static void each_mapping(bool (*visit)(const Mapping *, const void *), const void *context)
{
    static char chunk[4096], line[LINE_ROOM];
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    size_t length = 0;
    bool is_done = false;
    for (ssize_t count; !is_done && (count = read(maps, chunk, sizeof chunk)) > 0;) {
        for (ssize_t i = 0; i < count && !is_done; i++) {
            if (chunk[i] != '\n') {
                line[length] = chunk[i];
                length += length < sizeof line - 1;
                continue;
            }
            line[length] = '\0';
            length = 0;
            char *next = line;
            Mapping mapping = {.start = read_hexadecimal(&next), .path = strchr(line, '/')};
            mapping.end = read_hexadecimal(&next);
            mapping.permissions = next;
            next += sizeof "r-xp";
            mapping.offset = read_hexadecimal(&next);
            is_done = mapping.path != NULL && visit(&mapping, context);
        }
    }
    close(maps);
}

static bool contains(const Mapping *mapping, const void *address)
{
    return mapping->start <= (uintptr_t)address && (uintptr_t)address < mapping->end;
}

/* The library */

static void *instructions[MOST_FRAMES]; /* the innermost first */
static int first_instruction, blamed_instruction;
static char library[LINE_ROOM];

static void *faulting_instruction(const ucontext_t *context)
{
#if defined(__x86_64__)
    return (void *)context->uc_mcontext.gregs[REG_RIP];
#elif defined(__aarch64__)
    return (void *)context->uc_mcontext.pc;
#else
    (void)context;
    return NULL;
#endif
}

/* These abort, and copy to bad addresses, only on behalf of their callers. */
static bool is_runtime(const char *path)
{
    static const char *const names[] = {"/libc.so", "/libc-", "/libpthread", "/libstdc++", "/libc++", "/libgcc_s"};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(names); i++) {
        if (strncmp(strrchr(path, '/'), names[i], strlen(names[i])) == 0) {
            return true;
        }
    }
    return false;
}

static bool blame(const Mapping *mapping, const void *Py_UNUSED(unused))
{
    for (int i = first_instruction; i < blamed_instruction; i++) {
        if (contains(mapping, instructions[i]) && !is_runtime(mapping->path)) {
            blamed_instruction = i;
            strcpy(library, mapping->path);
        }
    }
    return false;
}

static bool blame_from(int first)
{
    first_instruction = first;
    blamed_instruction = MOST_FRAMES;
    each_mapping(blame, NULL);
    return blamed_instruction < MOST_FRAMES;
}

/* Its first call loads a library, which a handler must not. */
void crash_load_unwinder(void)
{
    backtrace((void *[1]){NULL}, 1);
}

static void unwind(const void *Py_UNUSED(unused))
{
    backtrace(instructions, MOST_FRAMES);
}

/* A later handler, such as faulthandler's, may have raised the signal anew. The fault lies beyond the last one. */
static int beyond_handlers(void *faulting)
{
    int first = MOST_FRAMES;
    const void *trampoline = NULL; /* to which every handler returns */
    for (int i = 1; i < MOST_FRAMES && instructions[i] != NULL; i++) {
        if (trampoline == NULL ? instructions[i] == faulting : instructions[i - 1] == trampoline) {
            trampoline = instructions[i - 1];
            first = i;
        }
    }
    return first;
}

void crash_add_library(const void *fault)
{
    void *faulting = faulting_instruction(((const Fault *)fault)->context);
    memset(instructions, 0, sizeof instructions);
    instructions[0] = faulting;
    if (!blame_from(0)) {
        crash_attempt(unwind, NULL);
        if (!blame_from(beyond_handlers(faulting))) {
            return;
        }
    }
    text_add_field("library", library);
}

/* The hint */

static bool add_hint(const char *opening, const char *path, const char *ending)
{
    text_add_item("\"hint\": \"");
    text_add(opening);
    text_add_bytes(path);
    text_add(ending);
    text_add("\"");
    return true;
}

static bool ends_before(const char *path, uintptr_t offset)
{
    struct stat file;
    uintptr_t page = offset & ~((uintptr_t)getpagesize() - 1);
    return stat(path, &file) == 0 && S_ISREG(file.st_mode) && (uintptr_t)file.st_size <= page;
}

static bool hint_if_full(char *path)
{
    struct statfs disk;
    char *last_slash = strrchr(path, '/');
    *last_slash = '\0';
    if (statfs(path, &disk) != 0 || disk.f_blocks == 0 || disk.f_bavail >= FEW_BLOCKS) {
        *last_slash = '/';
        return false;
    }
    if (strcmp(path, "/dev/shm") == 0) {
        return add_hint("", path, " is full: enlarge it (docker run --shm-size), or load fewer batches ahead");
    }
    return add_hint("the file system of ", path, " is full, and a mapped file needed room in it");
}

/* Without the address, which is lost when a signal is raised anew, any mapping in such a state is suspect. */
static bool explain(const Mapping *mapping, const void *address)
{
    if (address != NULL ? !contains(mapping, address) : mapping->permissions[0] != 'r') {
        return false;
    }
    uintptr_t touched = address != NULL ? (uintptr_t)address : mapping->end - 1;
    if (ends_before(mapping->path, mapping->offset + touched - mapping->start)) {
        return add_hint("", mapping->path, " was truncated while it was mapped into memory");
    }
    bool is_written_through = mapping->permissions[1] == 'w' && mapping->permissions[3] == 's';
    if (is_written_through && hint_if_full(mapping->path)) {
        return true;
    }
    return address != NULL && add_hint("it is in a mapping of ", mapping->path, ", which may have been rewritten");
}

void crash_add_hint(const void *argument)
{
    const Fault *fault = argument;
    if (fault->number == SIGBUS) {
        each_mapping(explain, fault->info->si_code > 0 ? fault->info->si_addr : NULL);
    }
}

#elif !defined(_WIN32)

void crash_load_unwinder(void) {}
void crash_add_library(const void *Py_UNUSED(fault)) {}
void crash_add_hint(const void *Py_UNUSED(fault)) {}

#endif
