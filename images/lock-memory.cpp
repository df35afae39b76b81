/*
 * The image's `python`. It runs the real one, and hands it IPC_LOCK if the pod has been given that capability.
 *
 * RDMA locks more memory than most container runtimes allow. Kubernetes can add IPC_LOCK to a container, but a process
 * that is not root loses it at its first exec, unless the file has the capability too. This file has it, and makes it
 * ambient, so that every process started from here keeps it. In a pod without the capability, nothing changes.
 */
#include <linux/capability.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static void hand_on_ipc_lock(void) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
  if (syscall(SYS_capget, &header, sets) == 0 && sets[0].permitted & CAP_TO_MASK(CAP_IPC_LOCK)) {
    sets[0].inheritable |= CAP_TO_MASK(CAP_IPC_LOCK);
    if (syscall(SYS_capset, &header, sets) || prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_IPC_LOCK, 0, 0))
      perror("genk8s: cannot hand on IPC_LOCK");
  }
}

/* The C library hides LD_LIBRARY_PATH and others from a file with capabilities. CUDA and EFA are found through it. */
static void restore_environment(void) {
  FILE *given = fopen("/proc/self/environ", "re");
  size_t size = 0;
  for (char *entry = NULL; given && getdelim(&entry, &size, '\0', given) > 0; entry = NULL)
    putenv(entry);
}

int main(int, char **arguments) {
  if (getauxval(AT_SECURE)) {
    hand_on_ipc_lock();
    restore_environment();
  }
  /* Python finds its virtual environment from this. */
  arguments[0] = (char *)PYTHON;
  execv(PYTHON, arguments);
  perror(PYTHON);
  return 127;
}
