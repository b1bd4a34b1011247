package rig

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// StartNginx runs nginx until the test ends, with directives as its only server block and all
// else at its default. It returns the address on 127.0.0.1, for which listen has any parameters.
func StartNginx(t *testing.T, listen, directives string) (addr string) {
	path, dir := Need(t, "nginx"), t.TempDir()
	free := Listen(t) // nginx cannot choose a free port.
	free.Close()
	addr = free.Addr().String()
	config := filepath.Join(dir, "nginx.conf")
	Check(t, os.WriteFile(config, fmt.Appendf(nil, `
daemon off;
master_process off;
pid nginx.pid;
error_log stderr info;
events {}
http {
	access_log off;
	client_body_temp_path .;
	proxy_temp_path .;
	fastcgi_temp_path .;
	uwsgi_temp_path .;
	scgi_temp_path .;
	server {
		listen %s %s;
		%s
	}
}
`, addr, listen, directives), 0o600))
	Start(t, exec.Command(path, "-p", dir, "-c", config, "-e", "stderr"))
	Eventually(t, "nginx listens", func() bool {
		c, err := net.Dial("tcp", addr)
		return err == nil && c.Close() == nil
	})
	return addr
}
