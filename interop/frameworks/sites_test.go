//go:build unix

// These tests run reactor under real web frameworks, each set up in its usual way.
package frameworks

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log"
	"log/slog"
	"net/http"
	"net/http/cookiejar"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/gin-contrib/gzip"
	ginsessions "github.com/gin-contrib/sessions"
	"github.com/gin-contrib/sessions/cookie"
	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	chimiddleware "github.com/go-chi/chi/v5/middleware"
	"github.com/gorilla/sessions"
	"github.com/labstack/echo/v5"
	echomiddleware "github.com/labstack/echo/v5/middleware"
	"github.com/reactor/reactor/interop/internal/rig"
)

// A route serves a GET from someone who has logged in. Each call of user reads that person's
// name from the framework's own context, which gin and echo reuse once the route has returned.
type route func(w http.ResponseWriter, r *http.Request, user func() string)

// A site is one framework's server under TLS, with logging, recovery, gzip and sessions.
// Beside its routes it has POST /login?user=NAME.
type site struct {
	routes            map[string]route // by path
	addr              string
	certFile, keyFile string
	secret            []byte  // signs the sessions
	requests          rig.Log // what the framework logs
}

// Each of these serves a site until ctx ends.
var frameworks = map[string]func(ctx context.Context, s *site) error{"gin": serveGin, "echo": serveEcho, "chi": serveChi}

func serveGin(ctx context.Context, s *site) error {
	gin.SetMode(gin.ReleaseMode)
	engine := gin.New()
	engine.Use(gin.LoggerWithWriter(&s.requests), gin.RecoveryWithWriter(log.Writer()), gzip.Gzip(gzip.DefaultCompression),
		ginsessions.Sessions("session", cookie.NewStore(s.secret)))
	engine.POST("/login", func(c *gin.Context) {
		session := ginsessions.Default(c)
		session.Set("user", c.Query("user"))
		if err := session.Save(); err != nil {
			c.AbortWithError(http.StatusInternalServerError, err)
			return
		}
		c.String(http.StatusOK, "welcome")
	})
	private := engine.Group("", func(c *gin.Context) {
		user, ok := ginsessions.Default(c).Get("user").(string)
		if !ok {
			c.AbortWithStatus(http.StatusUnauthorized)
			return
		}
		c.Set("user", user)
	})
	for path, serve := range s.routes {
		private.GET(path, func(c *gin.Context) {
			serve(c.Writer, c.Request, func() string { return c.GetString("user") })
		})
	}

	// RunTLS has no way to stop, but a request gives its server away.
	var server atomic.Pointer[http.Server]
	engine.NoRoute(func(c *gin.Context) { server.Store(c.Request.Context().Value(http.ServerContextKey).(*http.Server)) })
	context.AfterFunc(ctx, func() { cmp.Or(server.Load(), new(http.Server)).Close() })
	return engine.RunTLS(s.addr, s.certFile, s.keyFile)
}

func serveEcho(ctx context.Context, s *site) error {
	store, e := sessions.NewCookieStore(s.secret), echo.New()
	e.Logger = slog.New(slog.NewTextHandler(&s.requests, nil))
	e.Use(echomiddleware.RequestLogger(), echomiddleware.Recover(), echomiddleware.Gzip())
	e.POST("/login", func(c *echo.Context) error { return logIn(store, c.Response(), c.Request()) })
	requireLogin := func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			user, ok := loggedIn(store, c.Request())
			if !ok {
				return c.NoContent(http.StatusUnauthorized)
			}
			c.Set("user", user)
			return next(c)
		}
	}
	for path, serve := range s.routes {
		e.GET(path, func(c *echo.Context) error {
			serve(c.Response(), c.Request(), func() string { user, _ := c.Get("user").(string); return user })
			return nil
		}, requireLogin)
	}
	config := echo.StartConfig{Address: s.addr, BeforeServeFunc: func(server *http.Server) error {
		server.ErrorLog = log.Default() // as under the other frameworks
		return nil
	}}
	return config.StartTLS(ctx, e, rig.Must(os.ReadFile(s.certFile)), rig.Must(os.ReadFile(s.keyFile)))
}

func serveChi(ctx context.Context, s *site) error {
	type userKey struct{}
	store, router := sessions.NewCookieStore(s.secret), chi.NewRouter()
	router.Use(chimiddleware.RequestLogger(&chimiddleware.DefaultLogFormatter{Logger: log.New(&s.requests, "", 0), NoColor: true}),
		chimiddleware.Recoverer, chimiddleware.Compress(5))
	router.Post("/login", func(w http.ResponseWriter, r *http.Request) {
		if err := logIn(store, w, r); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		}
	})
	private := router.With(func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			user, ok := loggedIn(store, r)
			if !ok {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), userKey{}, user)))
		})
	})
	for path, serve := range s.routes {
		private.Get(path, func(w http.ResponseWriter, r *http.Request) {
			serve(w, r, func() string { return r.Context().Value(userKey{}).(string) })
		})
	}
	server := &http.Server{Addr: s.addr, Handler: router} // Chi leaves serving to net/http.
	context.AfterFunc(ctx, func() { server.Close() })
	return server.ListenAndServeTLS(s.certFile, s.keyFile)
}

func logIn(store sessions.Store, w http.ResponseWriter, r *http.Request) error {
	session, _ := store.Get(r, "session") // A bad cookie gives a new session.
	session.Values["user"] = r.FormValue("user")
	if err := session.Save(r, w); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "text/plain")
	_, err := io.WriteString(w, "welcome")
	return err
}

func loggedIn(store sessions.Store, r *http.Request) (user string, ok bool) {
	session, _ := store.Get(r, "session")
	user, ok = session.Values["user"].(string)
	return user, ok
}

// startSite serves routes under a framework until the test ends. The test fails if net/http
// logs anything. That is package log's output, so such tests cannot run in parallel.
func startSite(t *testing.T, framework string, routes map[string]route) *site {
	free := rig.Listen(t) // The frameworks' calls take an address, and gin's does not tell which port it got.
	free.Close()
	s := &site{routes: routes, addr: free.Addr().String(), secret: []byte(rand.Text())}
	s.certFile, s.keyFile = rig.WriteCertificate(t, t.TempDir())

	var complaints rig.Log
	usual := log.Writer()
	log.SetOutput(&complaints)
	stopped := make(chan error, 1)
	go func() {
		stopped <- frameworks[framework](t.Context(), s)
		close(stopped)
	}()
	t.Cleanup(func() {
		defer log.SetOutput(usual)
		if err := rig.Receive(t, stopped); err != nil && !errors.Is(err, http.ErrServerClosed) {
			t.Error(err)
		}
		if complaints.String() != "" {
			t.Errorf("net/http logged this, want nothing:\n%s", &complaints)
		}
	})

	probe := s.stranger(t)
	rig.Eventually(t, "the site answers", func() bool {
		select {
		case err := <-stopped:
			t.Fatal("the site did not start:", err)
		default:
		}
		response, err := probe.Get(s.url("/"))
		return err == nil && response.Body.Close() == nil
	})
	return s
}

// checkNoErrors fails the test if the framework has logged an error.
func (s *site) checkNoErrors(t *testing.T) {
	for line := range strings.Lines(s.requests.String()) {
		if strings.Contains(line, "ERROR") && !strings.Contains(line, "uri=/ status=404") { // That is startSite's probe.
			t.Errorf("the framework logged an error: %s", line)
		}
	}
}

func (s *site) url(path string) string { return "https://" + s.addr + path }

// stranger returns a client that has not logged in. Like a browser, it keeps cookies, takes
// gzip, and uses HTTP/2 for all but WebSockets.
func (s *site) stranger(t *testing.T) *http.Client {
	_, config := rig.Certificates()
	transport := &http.Transport{TLSClientConfig: config, ForceAttemptHTTP2: true, ResponseHeaderTimeout: rig.Patience}
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, Jar: rig.Must(cookiejar.New(nil))}
}

// logIn returns a client with a session.
func (s *site) logIn(t *testing.T, user string) *http.Client {
	client := s.stranger(t)
	response, err := client.Post(s.url("/login?user="+user), "", nil)
	rig.Check(t, err)
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); err != nil || string(body) != "welcome" || !response.Uncompressed || response.ProtoMajor != 2 {
		t.Fatalf("logging in gave %q and the error %v, over %s with gzip %v; want welcome, over HTTP/2 with gzip",
			body, err, response.Proto, response.Uncompressed)
	}
	return client
}
