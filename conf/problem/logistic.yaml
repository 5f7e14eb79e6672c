# Binary or multinomial, by the number of classes.
_target_: sgdstudy.Logistic
l2: 0.1
initial: null # the start: a list, or one number for every weight; 0 by default
