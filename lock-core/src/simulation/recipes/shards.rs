use super::*;

fn start(
    locks: impl DistributedLock,
    count: u32,
    books: &Books,
    replica: usize,
) -> JoinHandle<Result<()>> {
    let (shards, books) = (Shards::new(locks, "a", count), books.clone());
    tokio::spawn(async move {
        shards.run(|shard, _| books.clone().work((replica, shard), shard.to_string(), None)).await
    })
}

/// A third replica joins, and either it or the senior is struck while the shards move.
fn violations(defect: Option<Defect>) -> BTreeSet<&'static str> {
    sweep(80, async |world, fault, at| {
        let (books, mut replicas) = (Books::default(), Vec::new());
        for replica in 0..3 {
            sleep(ms(1000)).await;
            let (client, link) = world.connect().await;
            replicas.push((link, start(Locks(client, defect), 7, &books, replica)));
        }
        sleep(at).await;
        let (link, process) = &replicas[at.as_millis() as usize % 2 * 2];
        fault.strike(link, process);
        sleep(TTL * 3).await;
        books.check_exclusion()?;
        let even = if fault == Fault::Crash { &[3, 4][..] } else { &[2, 2, 3] };
        require(books.shares() == even, "uneven")
    })
}

#[test]
fn each_shard_has_one_worker_whatever_strikes_while_they_move() {
    assert_eq!(Vec::from_iter(violations(None)), NONE);
}

#[test]
fn planted_defect_is_caught() {
    assert!(violations(Some(Defect::HidesLosses)).contains("two at work"));
}

#[test]
fn only_the_shards_that_must_move_do_and_a_clean_leave_waits_for_no_ttl() {
    on_each_server(async |world| {
        let (books, mut replicas) = (Books::default(), Vec::new());
        for (replica, moves) in [16, 8, 5, 4].into_iter().enumerate() {
            let before = books.starts();
            replicas.push(start(world.client().await, 16, &books, replica));
            sleep(TTL / 5).await;
            assert_eq!(books.starts() - before, moves);
        }
        let before = books.starts();
        replicas.remove(1).abort();
        sleep(TTL / 10).await;
        assert_eq!((books.shares(), books.starts() - before), (vec![5, 5, 6], 4));

        let odd = start(world.client().await, 15, &books, 9).await.unwrap().unwrap_err();
        assert_eq!(odd.kind(), ErrorKind::InvalidInput);
        assert!(odd.to_string().contains("count of 15, and another of 16"), "{odd}");
        assert_eq!((books.check_exclusion(), books.starts() - before), (Ok(()), 4));
    });
}

#[test]
fn server_that_refuses_new_claims_stops_no_worker() {
    /// Refuses from a certain time on.
    #[derive(Debug)]
    struct Filling(Client, Instant);

    #[async_trait]
    impl DistributedLock for Filling {
        async fn acquire(&self, request: Request) -> Result<Guard> {
            if (self.1..self.1 + TTL * 2).contains(&Instant::now()) {
                return Err(crate::api::Error::new(ErrorKind::Overloaded, "full"));
            }
            self.0.acquire(request).await
        }

        async fn inspect(&self, name: &str) -> Result<Status> {
            self.0.inspect(name).await
        }
    }

    on_each_server(async |world| {
        let books = Books::default();
        let _staying = start(Filling(world.client().await, Instant::now() + TTL), 8, &books, 0);
        let leaving = start(world.client().await, 8, &books, 1);
        sleep(TTL).await;
        let before = books.starts();
        leaving.abort();
        sleep(TTL).await;
        assert_eq!(books.shares(), [4]);
        sleep(TTL * 2).await;
        assert_eq!((books.shares(), books.starts() - before), (vec![8], 4));
    });
}

#[test]
fn thousand_shards_on_fifty_replicas_settle_and_then_cost_only_renewals() {
    simulate(async {
        let (world, books, mut replicas) = (World::new(Kind::QUEUES), Books::default(), Vec::new());
        for replica in 0..50 {
            let (client, link) = world.connect().await;
            replicas.push((link, start(client, 1024, &books, replica)));
        }
        sleep(TTL).await;
        assert_eq!(books.shares(), [vec![20; 26], vec![21; 24]].concat());
        let requests = || replicas.iter().map(|(link, _)| link.requests()).sum::<usize>();
        let (before, starts) = (requests(), books.starts());
        sleep(TTL * 3).await;
        assert!(requests() - before <= 50 * (3 * 7 + 1), "{} requests", requests() - before);
        assert_eq!((books.check_exclusion(), books.starts()), (Ok(()), starts));
    });
}
