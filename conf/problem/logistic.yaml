# Binary or multinomial, by the number of classes.
_target_: sgdstudy.Logistic
l2: 0.1
