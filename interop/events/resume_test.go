//go:build unix

package events

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/reactor/reactor/interop/internal/rig"
)

// follow is a script that asks for a hundred messages at a time, and has the server end the stream
// in each batch but the first. Chromium alone reconnects. It gives a line for each message.
const follow = `new Promise((resolve, reject) => {
	const source = new EventSource("/events"), texts = [];
	const publish = end => fetch("/publish?end=" + end, { method: "POST" });
	source.addEventListener("open", () => publish("none"), { once: true });
	source.onerror = () => source.readyState == EventSource.CLOSED && reject(new Error("Chromium gave up"));
	source.onmessage = ({ data }) => {
		texts.push(data);
		if (data == "message 1199") resolve(texts.join("\n"));
		else if (data.endsWith("99")) publish(texts.length % 200 ? "abort" : "close");
	};
})`

func TestTheDocsRecipeResumesWithNoGap(t *testing.T) {
	rig.Need(t, "chromium")
	const messages, reconnections = 1200, 11 // That is more messages than the history holds.
	dir := buildRecipe(t)
	for protocol, scheme := range map[string]string{"HTTP/1.1": "http", "HTTP/2.0": "https"} {
		t.Run(scheme, func(t *testing.T) {
			server := exec.Command(filepath.Join(dir, "server"))
			server.Dir = dir
			output := rig.Start(t, server)
			got := strings.Split(rig.InChromium(t, output.Await(t, scheme+`://\S+/`), follow), "\n")
			for i, text := range got {
				if want := fmt.Sprint("message ", i); text != want {
					t.Fatalf("got %q, want %q", text, want)
				}
			}
			if len(got) != messages {
				t.Errorf("got %d messages, want %d", len(got), messages)
			}
			requests := output.String()
			all, fresh := strings.Count(requests, protocol+" after "), strings.Count(requests, `after ""`)
			if all != 1+reconnections || fresh != 1 {
				t.Errorf("got %d requests in %s and %d with no Last-Event-ID, want %d and 1", all, protocol, fresh, 1+reconnections)
			}
		})
	}
}

// buildRecipe returns a directory with a certificate and the program "server", which is
// testdata/resume.go with the topic that docs/broadcast.md prints.
func buildRecipe(t *testing.T) string {
	listings := rig.Listings("docs/broadcast.md")
	i := slices.IndexFunc(listings, func(listing string) bool { return strings.Contains(listing, "lastID") })
	if i < 0 {
		t.Fatal("docs/broadcast.md has no recipe that resumes from lastID")
	}
	dir := t.TempDir()
	rig.WriteCertificate(t, dir)
	recipe, main := filepath.Join(dir, "recipe.go"), filepath.Join(dir, "main.go")
	rig.Check(t, os.WriteFile(recipe, []byte(strings.Replace(listings[i], "package recipe", "package main", 1)), 0o600))
	rig.Check(t, os.WriteFile(main, rig.Must(os.ReadFile("testdata/resume.go")), 0o600))
	if out, err := exec.Command("go", "build", "-o", filepath.Join(dir, "server"), main, recipe).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return dir
}
