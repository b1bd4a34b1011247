package main

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// A commit is a copy of the repository at one of -commits.
type commit struct{ name, hash, dir string }

// checkOut copies each revision of a list with commas into b.dir.
func (b *bench) checkOut(list string) (all []commit, err error) {
	for _, name := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' }) {
		hash, err := exec.Command("git", "rev-parse", "--short", "--verify", "--end-of-options", name+"^{commit}").Output()
		if err != nil {
			return nil, fmt.Errorf("git knows no commit %q: %w", name, err)
		}
		c := commit{name: name, hash: strings.TrimSpace(string(hash))}
		c.dir = filepath.Join(b.dir, c.hash)
		archive := c.dir + ".tar"
		if err := os.MkdirAll(c.dir, 0o777); err != nil {
			return nil, err
		}
		for _, args := range [][]string{{"git", "-C", "..", "archive", "-o", archive, c.hash}, {"tar", "-C", c.dir, "-xf", archive}} {
			if out, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
				return nil, fmt.Errorf("%s: %w\n%s", args[0], err, out)
			}
		}
		all = append(all, c)
	}
	return all, nil
}

// buildAt compiles the commit's own version of pkg, which is the package of the first of
// files that the commit has. If it has none, buildAt compiles today's pkg with its library.
func (b *bench) buildAt(c commit, pkg string, files []string) (string, error) {
	for _, file := range files {
		file = filepath.Join(c.dir, "bench", file)
		if _, err := os.Stat(file); err == nil {
			own := filepath.Dir(file)
			return b.build(filepath.Base(own)+"-"+c.hash, own, ".", "")
		}
	}
	mod, err := os.ReadFile("go.mod")
	if err != nil {
		return "", err
	}
	sum, err := os.ReadFile("go.sum")
	if err != nil {
		return "", err
	}
	mod = bytes.Replace(mod, []byte("=> ../"), []byte("=> "+strconv.Quote(c.dir)), 1)
	if err := errors.Join(os.WriteFile(c.dir+".mod", mod, 0o666), os.WriteFile(c.dir+".sum", sum, 0o666)); err != nil {
		return "", err
	}
	return b.build(filepath.Base(pkg)+"-on-"+c.hash, ".", pkg, "", "-modfile", c.dir+".mod")
}

// earlierBuilds returns srv as each commit builds it, with files as for buildAt. It leaves
// out a commit that is too old to compile it.
func (b *bench) earlierBuilds(srv server, files ...string) (all []server) {
	for _, c := range b.commits {
		path, err := b.buildAt(c, srv.pkg, files)
		if err != nil {
			log.Printf("%s is left out: %.200v", c.name, err)
			continue
		}
		srv.name, srv.role, srv.path = c.name, earlier, path
		all = append(all, srv)
	}
	return all
}

// earlierServers is earlierBuilds, without the servers that lack the mode or the flags of s.
func (b *bench) earlierServers(srv server, s scenario) []server {
	args := slices.Concat([]string{"-mode", s.mode}, srv.args) // It exits at once, since its input is empty.
	if srv.foreign {
		args = slices.Concat(srv.args, []string{"-h"})
	}
	return slices.DeleteFunc(b.earlierBuilds(srv, srv.pkg+"/main.go"), func(old server) bool {
		out, err := exec.Command(old.path, args...).CombinedOutput()
		if err != nil {
			log.Printf("%s is left out: %.200s", old.name, bytes.TrimSpace(out))
		}
		return err != nil
	})
}
