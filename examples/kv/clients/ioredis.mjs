// This script tries ioredis against the server at the host and port that it is given.
import { deepEqual, equal, match, rejects } from 'node:assert/strict';
import Redis from 'ioredis';

const [host, port] = process.argv.slice(2);

// Left alone, ioredis would log an error and try again.
const connect = (options) =>
  new Redis(Number(port), host, options).on('error', (error) => {
    console.error(error);
    process.exit(1);
  });

const c = connect();
const hello = await c.hello(); // By default, ioredis flattens a map.
equal(hello[hello.indexOf('proto') + 1], 3);
equal(await c.ping(), 'PONG');
equal(await c.echo('hi'), 'hi');
equal(await c.get('k'), null);

for (const options of [[], ['EX', 3600], ['PX', 3600000], ['KEEPTTL']]) {
  const value = `with ${options}`;
  equal(await c.set('k', value, ...options), 'OK');
  equal(await c.get('k'), value);
}
const binary = Buffer.from([0, 13, 10, 255]);
equal(await c.setex('k', 3600, binary), 'OK');
deepEqual(await c.getBuffer('k'), binary);
equal(await c.psetex('k', 3600000, ''), 'OK');
equal(await c.get('k'), '');

equal(await c.incr('n'), 1);
equal(await c.incrby('n', 10), 11);
equal(await c.decr('n'), 10);
equal(await c.decrby('n', 15), -5);
await rejects(c.incr('k'), { message: /^ERR value is not an integer/ });

const replies = await c.pipeline().get('n').del('k', 'n', 'other').get('n').exec();
deepEqual(replies, [[null, '-5'], [null, 2], [null, null]]);
match(await c.info(), /^# Server\r\nredis_version:/);
equal(await c.quit(), 'OK');

const named = connect({ connectionName: 'me' });
equal(await named.select(0), 'OK');
equal(await named.quit(), 'OK');

console.log('done');
