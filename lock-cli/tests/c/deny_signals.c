// For LD_PRELOAD. A process called "privileged" cannot be signalled, as if it ran under sudo.
// The rules are the kernel's: SIGCONT is exempt, and signalling a group succeeds if it reaches anyone.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_privileged(pid_t pid) {
    char path[32], name[32] = "";
    snprintf(path, sizeof path, "/proc/%d/comm", pid);
    FILE *file = fopen(path, "r");
    if (!file) return 0;
    int found = fgets(name, sizeof name, file) && strcmp(name, "privileged\n") == 0;
    fclose(file);
    return found;
}

// Running a setuid program cancels the signal on the parent's death.
__attribute__((constructor)) static void outlive_the_parent(void) {
    if (is_privileged(getpid())) prctl(PR_SET_PDEATHSIG, 0);
}

int kill(pid_t pid, int signal) {
    if (pid < -1) return killpg(-pid, signal);
    if (signal != SIGCONT && is_privileged(pid)) {
        errno = EPERM;
        return -1;
    }
    return syscall(SYS_kill, pid, signal);
}

int killpg(pid_t group, int signal) {
    int error = ESRCH;
    DIR *proc = opendir("/proc");
    for (struct dirent *entry; (entry = readdir(proc));) {
        pid_t pid = atoi(entry->d_name);
        if (pid <= 0 || getpgid(pid) != group) continue;
        if (kill(pid, signal) == 0) error = 0;
        else if (error) error = errno;
    }
    closedir(proc);
    errno = error;
    return error ? -1 : 0;
}
