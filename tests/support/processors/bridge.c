/* Runs the engine under an emulator, on the memory of the test that started it.
 *
 * The test sends a call's number and four addresses. A page that the engine touches is then asked
 * for, and afterwards each byte that it changed is sent back. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SIZE = 4096, MOST_PAGES = 1 << 14 };

typedef void Call(void *, void *, void *, void *);
Call t5_remember, t5_encode, t5_hand_over, t5_decode, t5_offer;
extern const int64_t t5_sizes[7];

static char *pages[MOST_PAGES], before[MOST_PAGES][SIZE];
static volatile int count;

static void receive(void *to, size_t size) {
    for (ssize_t got; size; size -= (size_t)got, to = (char *)to + got)
        if ((got = read(0, to, size)) <= 0)
            _exit(0);
}

static void send_bytes(const void *from, size_t size) {
    if (write(1, from, size) != (ssize_t)size)
        abort();
}

/* A size of 0 asks for the page at `address`, and an address of 0 ends the call. */
static void announce(const void *address, int64_t size) {
    send_bytes((int64_t[]){(int64_t)address, size}, 16);
}

static void fetch(int signal, siginfo_t *fault, void *context) {
    (void)signal, (void)context;
    char *page = (char *)((uintptr_t)fault->si_addr / SIZE * SIZE);
    if (!page || count == MOST_PAGES)
        abort();
    mmap(page, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    announce(page, 0);
    receive(page, SIZE);
    memcpy(before[count], page, SIZE);
    pages[count++] = page;
}

int main(void) {
    Call *calls[] = {t5_remember, t5_encode, t5_hand_over, t5_decode, t5_offer};
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = fetch, .sa_flags = SA_SIGINFO}, NULL);
    send_bytes(t5_sizes, sizeof t5_sizes);
    for (void *call[5];; announce(NULL, 0)) {
        receive(call, sizeof call);
        calls[(intptr_t)call[0]](call[1], call[2], call[3], call[4]);
        for (; count; munmap(pages[--count], SIZE)) {
            const char *page = pages[count - 1], *old = before[count - 1];
            for (int start = 0, end; start < SIZE; start = end + 4) {
                for (end = start; end < SIZE && memcmp(page + end, old + end, 4);)
                    end += 4;
                if (end > start) {
                    announce(page + start, end - start);
                    send_bytes(page + start, (size_t)(end - start));
                }
            }
        }
    }
}
