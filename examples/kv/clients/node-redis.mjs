// This script tries node-redis against the server at the host and port that it is given.
import { deepEqual, equal, match, rejects } from 'node:assert/strict';
import { createClient } from 'redis';

const [host, port] = process.argv.slice(2);

// With no listener for errors, Node ends the script at the first one.
const connect = (options) => createClient({ url: `redis://${host}:${port}`, ...options }).connect();

const c = await connect();
equal((await c.hello()).proto, 3);
equal(await c.ping(), 'PONG');
equal(await c.echo('hi'), 'hi');
equal(await c.get('k'), null);

for (const expiration of [undefined, { type: 'EX', value: 3600 }, { type: 'PX', value: 3600000 }, 'KEEPTTL']) {
  const value = `with ${JSON.stringify(expiration)}`;
  equal(await c.set('k', value, { expiration }), 'OK');
  equal(await c.get('k'), value);
}
equal(await c.setEx('k', 3600, 'é\r\n'), 'OK');
equal(await c.get('k'), 'é\r\n');
equal(await c.pSetEx('k', 3600000, ''), 'OK');
equal(await c.get('k'), '');

equal(await c.incr('n'), 1);
equal(await c.incrBy('n', 10), 11);
equal(await c.decr('n'), 10);
equal(await c.decrBy('n', 15), -5);
await rejects(c.incr('k'), { message: /^ERR value is not an integer/ });

// Commands from one tick leave as a pipeline.
deepEqual(await Promise.all([c.get('n'), c.del(['k', 'n', 'other']), c.get('n')]), ['-5', 2, null]);
match(await c.info(), /^# Server\r\nredis_version:/);
equal(await c.quit(), 'OK');

const named = await connect({ name: 'me' });
equal(await named.select(0), undefined);
await named.close();

console.log('done');
