package main

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// cores says where processes may run.
type cores struct{ server, load, all unix.CPUSet }

// findCores gives the first core that this process may use to the servers, and the second to the load.
func findCores() (c cores, err error) {
	if err := unix.SchedGetaffinity(0, &c.all); err != nil {
		return c, err
	}
	var ids []int
	for id := range 8 * int(unsafe.Sizeof(c.all)) {
		if c.all.IsSet(id) {
			ids = append(ids, id)
		}
	}
	if len(ids) < 2 {
		return c, errors.New("two cores are needed")
	}
	c.server.Set(ids[0])
	c.load.Set(ids[1])
	runtime.GOMAXPROCS(2) // or the runtime would follow pinSelf down to 1
	return c, nil
}

// pinSelf confines every thread of this process to set, and so its future threads and children.
func pinSelf(set unix.CPUSet) error {
	for range 2 { // again, for a thread born during the first pass
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			if err := unix.SchedSetaffinity(id, &set); err != nil && err != unix.ESRCH {
				return err
			}
		}
	}
	return nil
}

// onCores calls f on a thread confined to set. A child that f starts stays there.
func onCores(set unix.CPUSet, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var old unix.CPUSet
	if err := errors.Join(unix.SchedGetaffinity(0, &old), unix.SchedSetaffinity(0, &set)); err != nil {
		return err
	}
	defer unix.SchedSetaffinity(0, &old)
	return f()
}
