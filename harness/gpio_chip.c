/* A stand-in for the kernel's GPIO character device (uAPI v2), for LD_PRELOAD under libgpiod.
 *
 * A regular file whose name starts with "gpiochip" is a chip. Its byte n is the level of line n,
 * "0" or "1", which persists after the holder dies, as on a Raspberry Pi. Line n is named GPIOn,
 * and a lock on its byte marks it as requested.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/gpio.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define CALL_NEXT(name, ...) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__)

/* The one request of this process. */
static struct gpio_v2_line_request held;

static int fail_with(int code) {
    errno = code;
    return -1;
}

int stat(const char *path, struct stat *status) {
    int result = fstatat(AT_FDCWD, path, status, 0);
    if (!result && S_ISREG(status->st_mode) && strstr(path, "/gpiochip")) {
        status->st_mode = S_IFCHR | 0660;
        status->st_rdev = makedev(4095, 0);
    }
    return result;
}

/* Wheels are built for an older glibc, in which stat() is this function. */
int __xstat(int version, const char *path, struct stat *status) { return stat(path, status); }

char *realpath(const char *path, char *resolved) {
    if (!strcmp(path, "/sys/dev/char/4095:0/subsystem")) return strdup("/sys/bus/gpio");
    return CALL_NEXT(realpath, path, resolved);
}

static int write_levels(__u64 mask, __u64 values) {
    int is_active_low = !!(held.config.flags & GPIO_V2_LINE_FLAG_ACTIVE_LOW);
    if (!(held.config.flags & GPIO_V2_LINE_FLAG_OUTPUT)) return fail_with(EPERM);
    for (unsigned i = 0; i < held.num_lines; i++) {
        char level = '0' + ((values >> i & 1) ^ is_active_low);
        if (mask >> i & 1 && pwrite(held.fd, &level, 1, held.offsets[i]) < 0) return -1;
    }
    return 0;
}

static int request_lines(int fd, struct gpio_v2_line_request *request) {
    __u64 values = 0;
    for (unsigned i = 0; i < request->num_lines; i++) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = request->offsets[i], .l_len = 1};
        if (fcntl(fd, F_OFD_SETLK, &lock)) return fail_with(EBUSY);
    }
    request->fd = dup(fd);
    held = *request;
    for (unsigned i = 0; i < held.config.num_attrs; i++) {
        struct gpio_v2_line_config_attribute *item = &held.config.attrs[i];
        if (item->attr.id == GPIO_V2_LINE_ATTR_ID_FLAGS) held.config.flags = item->attr.flags;
        if (item->attr.id == GPIO_V2_LINE_ATTR_ID_OUTPUT_VALUES)
            values = item->attr.values & item->mask;
    }
    return write_levels(~0ULL, values);
}

static int get_line_info(int fd, struct gpio_v2_line_info *info) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = info->offset, .l_len = 1};
    if (info->offset >= lseek(fd, 0, SEEK_END)) return fail_with(EINVAL);
    fcntl(fd, F_OFD_GETLK, &lock);
    sprintf(info->name, "GPIO%u", info->offset);
    info->flags = lock.l_type == F_UNLCK ? GPIO_V2_LINE_FLAG_INPUT : GPIO_V2_LINE_FLAG_USED;
    strcpy(info->consumer, lock.l_type == F_UNLCK ? "" : "pdwatch");
    return 0;
}

int ioctl(int fd, unsigned long command, ...) {
    va_list arguments;
    va_start(arguments, command);
    void *data = va_arg(arguments, void *);
    va_end(arguments);
    struct gpio_v2_line_values *values = data;
    switch ((unsigned)command) {
    case GPIO_GET_CHIPINFO_IOCTL:
        *(struct gpiochip_info *)data =
            (struct gpiochip_info){"gpiochip", "stand-in", lseek(fd, 0, SEEK_END)};
        return 0;
    case GPIO_V2_GET_LINEINFO_IOCTL:
        return get_line_info(fd, data);
    case GPIO_V2_GET_LINE_IOCTL:
        return request_lines(fd, data);
    case GPIO_V2_LINE_SET_VALUES_IOCTL:
        return write_levels(values->mask, values->bits);
    }
    return CALL_NEXT(ioctl, fd, command, data);
}
